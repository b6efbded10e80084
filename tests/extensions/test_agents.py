"""rollout.agent: what a user's own program samples at its address is trained on, and no more."""

import json
import random
import time
from dataclasses import replace

import harness
import numpy
import psutil
import pytest
import tiny
import torch
from engines import VLLM, needs_vllm
from replay import assert_replays
from servers import Sglang, sglang

import algos
import picoverl
import rewards
import rollout
import workers
from data import Batch
from picoverl import distributed
from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError

pytestmark = pytest.mark.device

PROGRAMS = harness.ROOT / "tests" / "programs.py"
NO_SCORER = "reward.custom_reward_function.path=null"
ONE_STEP = "trainer.total_training_steps=1"


def agent(name, path=PROGRAMS):
    return f"rollout.agent.path={path} rollout.agent.name={name} {NO_SCORER}"


def roomy(name):
    return f"{agent(name)} data.max_prompt_length=120"


def rows(tmp_path, *truths, **more):
    """Return the overrides for one batch with these ground truths."""
    made = [tiny.row(f"{i}+", truth, **more) for i, truth in enumerate(truths)]
    path = tiny.write_rows(tmp_path / "rows.jsonl", made)
    return f"""data.train_files={path} data.train_batch_size={len(made)} data.shuffle=false
        actor.ppo_mini_batch_size={len(made)}"""


def turns_of(line):
    """Return each turn's context and sampled ids, by its number."""
    found = {}
    for each in line["sequences"]:
        ids = each["response_ids"]
        assert [turn >= 0 for turn in each["turns"]] == list(map(bool, each["response_mask"]))
        for turn in set(each["turns"]) - {-1}:
            assert turn not in found
            start, count = each["turns"].index(turn), each["turns"].count(turn)
            found[turn] = (each["prompt_ids"] + ids[:start], ids[start : start + count])
    return dict(sorted(found.items()))


def calls_of(run, step):
    return [sorted(turns_of(line).values()) for line in run.rollouts(step)]


def assert_trains_on_what_was_asked(run):
    """Check each sampled token's context against the program's own log of its calls."""
    tokenizer = tiny.tokenizer()

    def text(ids, hidden=()):
        return tokenizer.decode([i for i in ids if i < len(tokenizer) and i not in hidden])

    for line in run.rollouts(1):
        trained = [
            (text(context), len(context), len(ids)) for context, ids in turns_of(line).values()
        ]
        asked = []
        for call in line["info"]["log"]:
            shown = tokenizer.apply_chat_template(
                call["messages"], add_generation_prompt=True, tokenize=False
            )
            # The tiny vocabulary has all that the programs write.
            asked.append((shown, call["prompt_tokens"], call["completion_tokens"]))
        assert sorted(trained) == sorted(asked)
        sampled = [text(ids, (tiny.EOS, tiny.END)) for _, ids in turns_of(line).values()]
        for call in line["info"]["log"]:
            assert any(each.startswith(call["content"]) for each in sampled)
        assert line["output"] == line["info"]["log"][-1]["content"]


# What is trained


def test_an_agent_that_appends_trains_as_the_environment_does(toy, monkeypatch):
    from picoverl.extensions.agents.episode import Episode

    # Later turns draw other random numbers in the two loops, so give the agent the other's.
    def by_turn(episode, ids):
        turn = len(episode.turns)
        return distributed.derive_seed(episode.seed, turn) if turn else own_seed(episode, ids)

    own_seed = Episode._seed_of
    monkeypatch.setattr(Episode, "_seed_of", by_turn)
    # The template must write the token that ends a turn, and the game must not escape any.
    model = tiny.model(tie_word_embeddings=False)
    with torch.no_grad():
        model.lm_head.weight[[tiny.PAD, tiny.BOS, tiny.EOS, 4]] = 0
    path = tiny.save(toy.root / "one stop".replace(" ", "_"), model)
    harness.write_json(path / "generation_config.json", {"eos_token_id": tiny.END})
    tiny.tokenizer(eos="<end>").save_pretrained(path)
    both = f"""{toy.ppo} model.path={path} data.max_response_length=80
        actor.loss_agg_mode=seq-mean-token-mean"""

    own = toy.train(agent("appends"), both)
    looped = toy.train(toy.game, NO_SCORER, both)
    for step in (1, 2, 3):
        for line, expected in zip(own.rollouts(step), looped.rollouts(step), strict=True):
            for key in ("prompt_ids", "response_ids", "response_mask", "turns", "turn_rewards"):
                assert line[key] == expected[key]
            assert line["score"] == expected["score"]
    assert own.series("agent/sequences/mean") == [1, 1, 1]
    assert min(own.series("agent/calls/mean")) > 1.5
    assert harness.relative_error(own.state(), looped.state()) < 1e-5
    for pair in zip(own.gradients(), looped.gradients(), strict=True):
        assert harness.relative_error(*pair) < 1e-4


def variants(toy):
    lora = f"model.lora_adapter_path={toy.adapter}"
    several_updates = "actor.ppo_mini_batch_size=2 actor.ppo_epochs=2 actor.optim.lr=0.003"
    return {
        "ppo": f"{roomy('rewrites')} {toy.ppo} actor.ppo_max_token_len_per_gpu=60",
        "gspo": f"""{roomy("rewrites")} {several_updates} actor.policy_loss.loss_mode=gspo
            actor.loss_agg_mode=seq-mean-token-mean actor.ppo_max_token_len_per_gpu=30""",
        "parallel": f"{roomy('in_parallel')} actor.loss_agg_mode=seq-mean-token-mean",
        "lora, kl": f"{roomy('rewrites')} {lora} actor.use_kl_loss=true",
        "top-k": f"{roomy('rewrites')} rollout.top_k=8",
        "teacher": f"{roomy('rewrites')} {toy.teacher}",
        "unpacked": f"{roomy('rewrites')} model.path={toy.family('bloom')}",
        "recurrent": f"{roomy('rewrites')} model.path={toy.family('qwen3_5_text')}",
    }


NAMES = ["ppo", "gspo", "parallel", "lora, kl", "top-k", "teacher", "unpacked", "recurrent"]


def assert_is_right(toy, run, name):
    assert_trains_on_what_was_asked(run)
    assert min(run.series("agent/sequences/mean")) > 2
    assert_replays(run, toy.adapter if "lora" in name else None)


@pytest.mark.parametrize("name", harness.cases(NAMES, quick=["ppo", "gspo"]))
def test_a_rewritten_history_equals_the_plain_replay(toy, name):
    assert_is_right(toy, toy.train(variants(toy)[name]), name)


@pytest.mark.slow
def test_only_a_loss_that_needs_whole_episodes_takes_two_passes(toy, monkeypatch):
    def refuse(*_):
        raise AssertionError("two passes")

    monkeypatch.setattr(workers.Learner, "backward_in_two_passes", refuse)
    toy.train(roomy("rewrites"), ONE_STEP, "actor.ppo_epochs=2")
    with pytest.raises(AssertionError, match="two passes"):
        toy.train(variants(toy)["gspo"])


@pytest.mark.parametrize("loss", ["vanilla", "cispo", "gspo", "geo_mean"])
def test_the_probe_is_not_misled_by_constant_advantages(toy, loss):
    from picoverl.extensions.agents.sequences import is_sum_over_sequences

    config = toy.command(f"actor.policy_loss.loss_mode={loss}").config
    batch = Batch.from_tokens([[1]] * 2, [[2] * 6] * 2, [1, 0])
    batch = replace(
        batch,
        rollout_log_probs=-torch.ones(2, 6),
        # Without an old policy every ratio is 1, and only the advantages can show a difference.
        old_log_probs=None if loss == "geo_mean" else -torch.ones(2, 6),
        advantages=torch.ones(2, 6),
        loss_weights=torch.ones(2, 6) / 12,
        sequences=torch.tensor([[0, 0, 1, 1, 0, 0]] * 2),
        sequence_prompts=[[torch.tensor([1]), torch.tensor([3])]] * 2,
    )

    def objective(batch, outputs):
        return algos.actor_loss(batch, outputs, config, torch.Generator())

    names, rows = ("log_probs", "entropy"), torch.ones(2, dtype=torch.bool)
    is_sum = is_sum_over_sequences(objective, batch, rows, names, 0)
    assert is_sum == (loss in ("vanilla", "cispo"))


def test_racing_calls_repeat_and_resume(toy, monkeypatch):
    settings = f"{variants(toy)['parallel']} trainer.save_freq=1"
    monkeypatch.setenv("JITTER", "0.03")
    first = toy.train(settings)
    resume = (
        f"trainer.resume_mode=resume_path trainer.resume_from_path={first.folder}/global_step_1"
    )
    resumed = toy.train(settings, resume, "rollout.agent.max_concurrent=5")
    assert calls_of(resumed, 2) == calls_of(first, 2)
    orders = [[turns_of(line) for line in run.rollouts(2)] for run in (first, resumed)]
    assert orders[0] != orders[1]
    assert harness.relative_error(resumed.gradients()[0], first.gradients()[1]) < 1e-5
    assert_is_right(toy, first, "parallel")
    for calls in calls_of(first, 1):  # the twins, and the branches, each have their own seed
        long_replies = [tuple(ids) for _, ids in calls if len(ids) > 3]
        assert len(set(long_replies)) == len(long_replies)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hf", "vllm"])
def test_the_same_on_one_rank_and_on_two(toy, engine, monkeypatch):
    if engine == "vllm" and vllm_setup.version() is None:
        pytest.skip("vLLM is not installed")
    monkeypatch.setenv("JITTER", "0.05")
    names = ["ppo", "gspo", "parallel", "lora, kl"]
    jobs = {name: f"{variants(toy)[name]} {VLLM * (engine == 'vllm')}" for name in names}
    one, two = toy.launch(1, jobs), toy.launch(2, jobs)
    for name in names:
        assert_is_right(toy, one[name], name)
        assert_is_right(toy, two[name], name)
        assert calls_of(one[name], 2) == calls_of(two[name], 2)


@pytest.mark.slow
@needs_vllm
def test_a_tensor_parallel_engine_runs_each_episode_once(toy):
    job = f"{variants(toy)['parallel']} {VLLM} rollout.tensor_model_parallel_size=2"
    assert_is_right(toy, toy.launch(2, {"parallel": job})["parallel"], "parallel")


@pytest.mark.slow
def test_on_a_server(toy):
    with sglang(Sglang(toy.model)) as settings:
        assert_is_right(toy, toy.train(variants(toy)["ppo"], settings), "ppo")


@pytest.mark.slow
def test_the_engines_routes_are_replayed_in_every_sequence(toy, monkeypatch):
    from picoverl.extensions.routing_replay import Replay

    def choose(replay, router, choice):
        are_forced.append(bool((replay.forced >= 0).all()))
        return own_choose(replay, router, choice)

    are_forced, own_choose = [], Replay._choose
    monkeypatch.setattr(Replay, "_choose", choose)
    r3 = """model_engine=megatron actor.megatron.router_replay.mode=R3
        rollout.enable_rollout_routing_replay=true"""
    assert_replays(toy.train(roomy("rewrites"), r3, f"model.path={toy.family('qwen3_moe')}"))
    assert are_forced and all(are_forced)


@pytest.mark.slow
def test_dumps_and_dynamic_sampling_keep_the_sequences(toy, tmp_path):
    settings = f"""{roomy("rewrites")} algorithm.filter_groups.enable=true skip.rollout.enable=true
        skip.rollout.dump_dir={tmp_path} skip.rollout.steps=[1,2]"""
    first, second = toy.train(settings), toy.train(settings)
    assert second.series("skip/loaded") == [1, 1]
    assert [x["score"] for x in first.rollouts(2)] == [x["score"] for x in second.rollouts(2)]
    assert_is_right(toy, second, "")


# The function


def test_inputs_and_results(toy, tmp_path, capfd):
    data = rows(tmp_path, "4", "5", level=3)
    scorer = tmp_path / "scorer.py"
    scorer.write_text(
        "def compute_score(solution_str, extra_info):\n"
        "    return {'score': 2, 'saw': [solution_str, extra_info['messages']]}"
    )
    more = f"data.val_files={tmp_path}/rows.jsonl reward.custom_reward_function.path={scorer}"
    run = toy.train(
        agent("inputs"), data, more, ONE_STEP, f"trainer.validation_data_dir={tmp_path}"
    )
    lines = run.rollouts(1)
    for line in lines:
        messages, seed, *others = line["info"]["given"]
        assert messages == [{"role": "user", "content": f"{line['group']}+"}]
        assert others == ["train", "toy", line["gts"], 3] and 0 <= seed < 2**31
        expected = [random.Random(seed).random(), numpy.random.RandomState(seed).rand()]
        assert line["info"]["draws"] == expected
        assert line["score"] == 2.25 and line["parts"]["agent"] == 0.25
        reply = {"role": "assistant", "content": line["output"]}
        assert line["info"]["saw"] == [line["output"], [{"role": "user", "content": "hi"}, reply]]
    assert len({line["info"]["given"][1] for line in lines}) == 2
    assert len({x["parts"]["pid"] for x in lines}) == len({x["info"]["url"] for x in lines}) == 6
    validated = harness.read_jsonl(tmp_path / "0.jsonl")
    assert {line["info"]["given"][2] for line in validated} == {"val"}
    assert capfd.readouterr().err.count("temperature. That is overruled") == 1


@pytest.mark.slow
def test_a_reward_model_reads_the_last_call(toy):
    more = f"reward.reward_model.enable=true reward.reward_model.model_path={toy.critic}"
    model, tokenizer = tiny.classifier(), tiny.tokenizer()
    for line in toy.train(roomy("rewrites"), more, ONE_STEP).rollouts(1):
        ids = tokenizer.apply_chat_template(line["messages"], return_tensors="pt")["input_ids"]
        if tiny.PAD not in ids:  # which transformers would take for padding
            expected = model(ids).logits.item()
            assert line["parts"]["reward_model"] == pytest.approx(expected, abs=1e-4)


def test_a_built_in_rule_scores_only_what_the_function_does_not(toy, tmp_path, monkeypatch):
    monkeypatch.setitem(rewards.RULES, "toy", lambda response, truth, truncated: 10)
    run = toy.train(agent("as_told"), rows(tmp_path, "1", "2"), ONE_STEP)
    pairs = {
        (line["parts"]["agent"] < 0, line["score"] - line["parts"]["agent"])
        for line in run.rollouts(1)
    }
    assert pairs == {(True, 0), (False, 10)}


@pytest.mark.parametrize(
    "top",
    harness.cases(["plain", "client", "copy", "thread", "generator"], quick=["plain", "client"]),
)
def test_the_file_is_imported_once_unless_a_fork_could_not_use_it(toy, tmp_path, top):
    tops = {
        "plain": "address = lambda: os.environ['OPENAI_BASE_URL']",
        "client": "url = os.environ.get('OPENAI_BASE_URL'); address = lambda: url",
        "copy": "variables = os.environ.copy(); address = lambda: variables['OPENAI_BASE_URL']",
        "generator": "import random; RNG = random.Random(); address = lambda: ADDRESS()\n"
        "ADDRESS = lambda: os.environ['OPENAI_BASE_URL']",
        "thread": "pool = ThreadPoolExecutor(1); pool.submit(int).result()\n"
        "address = lambda: pool.submit(os.getenv, 'OPENAI_BASE_URL').result()",
    }
    (tmp_path / "own.py").write_text(f"""
import os, sys
from concurrent.futures import ThreadPoolExecutor
import programs
print("imported", "tqdm" in sys.modules, file=open({str(tmp_path / "log")!r}, "a"), flush=True)
import tqdm
{tops[top]}
def run(base_url, messages):
    assert address() == base_url
    return programs.noise(programs.ask(messages))
""")
    run = toy.train(agent("run", tmp_path / "own.py"), rows(tmp_path, "1"), ONE_STEP)
    assert run.series("agent/errors") == [0]
    # An episode that imports the file for itself still has its libraries from the server.
    again = [] if top == "plain" else ["imported True"] * 3
    assert (tmp_path / "log").read_text().splitlines() == ["imported False", *again]


@pytest.mark.parametrize("top", harness.cases(["", "os.getenv('OPENAI_BASE_URL')"], quick=[""]))
def test_an_edit_changes_no_running_job(toy, tmp_path, top, monkeypatch):
    def write(score):
        function = f"def run(messages):\n    programs.ask(messages)\n    return {score}"
        (tmp_path / "own.py").write_text(f"import os, programs\n{top}\n{function}")

    def update_then_edit(self, batch, step):
        write(7)
        return update(self, batch, step)

    write(1)
    update = workers.Actor.update
    monkeypatch.setattr(workers.Actor, "update", update_then_edit)
    settings = f"{agent('run', tmp_path / 'own.py')} {rows(tmp_path, '1')} trainer.save_freq=1"
    run = toy.train(settings)
    assert run.series("critic/score/mean") == [1, 1]
    toy.train(settings, "trainer.total_training_steps=3", folder=run.folder)
    assert run.series("critic/score/mean") == [1, 1, 7]


@pytest.mark.slow
def test_a_function_that_is_passed_from_python(toy, tmp_path):
    import programs

    settings = dict(each.split("=", 1) for each in toy.arguments(ONE_STEP, NO_SCORER))
    settings = {key: harness.yaml.safe_load(value) for key, value in settings.items()}
    settings = {k: float(x) if k.endswith(("lr", "eps")) else x for k, x in settings.items()}
    folder = picoverl.train(
        settings | {"rollout.agent": lambda messages: len(programs.ask(messages))}
    )
    lines = harness.Run(folder).rollouts(1)
    assert [line["score"] for line in lines] == [len(line["output"]) for line in lines]


def test_processes_end_with_their_episode(toy, tmp_path, monkeypatch):
    def count_then_update(self, batch, step):
        pids = [int(path.name) for path in (tmp_path / "pids").iterdir()]
        alive.extend(
            harness.survivors([psutil.Process(p) for p in pids if psutil.pid_exists(p)], 1)
        )
        checked.extend(pids)
        return update(self, batch, step)

    alive, checked, update = [], [], workers.Actor.update
    monkeypatch.setattr(workers.Actor, "update", count_then_update)
    (tmp_path / "pids").mkdir()
    data = rows(tmp_path, "return", "die", extra_info={"marker": str(tmp_path / "pids")})
    toy.train(agent("leaves_daemons"), data, ONE_STEP)
    assert len(checked) == 6 and not alive


@pytest.mark.slow
def test_max_concurrent(toy, tmp_path):
    (tmp_path / "open").mkdir()
    data = rows(tmp_path, "1", "2", extra_info={"marker": str(tmp_path / "open")})
    run = toy.train(agent("counts_the_others"), data, ONE_STEP, "rollout.agent.max_concurrent=2")
    assert max(line["parts"]["open"] for line in run.rollouts(1)) == 2


@pytest.mark.slow
def test_tools_through_the_openai_client(toy, tmp_path):
    run = toy.train(agent("uses_tools"), toy.caller, ONE_STEP, "data.max_response_length=20")
    assert run.series("agent/errors") == [0]
    choices = [choice for line in run.rollouts(1) for choice in line["info"]["seen"]]
    calls = [call for choice in choices for call in choice["message"]["tool_calls"] or ()]
    assert {json.loads(call["function"]["arguments"])["a"] for call in calls} == {1}
    assert len({call["id"] for call in calls}) == len(calls)
    contents = "".join(choice["message"]["content"] or "" for choice in choices)
    assert '"b": }' in contents and '"b": 1' not in contents  # only a malformed call stays
    assert_replays(run)

    # The exported template shows a deployed agent what the trained one saw.
    tokenizer = tiny.transformers.AutoTokenizer.from_pretrained(run.folder / "hf")
    line = next(x for x in run.rollouts(1) if len(x["info"]["seen"]) > 1)
    text = tokenizer.apply_chat_template(line["messages"][:-1], tokenize=False)
    assert '<tool_call>{"name": "add", "arguments": {"a": 1, "b": ' in text and "t:sum " in text


# Failures and limits


def test_failed_episodes_are_left_out(toy, tmp_path, capfd):
    truths = ["raise", "die", "hang", "silent", "always recover", "none"]
    more = """rollout.n=6 trainer.seed=2 rollout.agent.timeout=1.5
        algorithm.norm_adv_by_std_in_grpo=false"""
    run = toy.train(agent("as_told"), rows(tmp_path, *truths), more, ONE_STEP)
    lines = run.rollouts(1)
    reasons = ["sandbox is down", "status 3", "rollout.agent.timeout", "must call", "sandbox", None]
    for group, reason in enumerate(reasons):
        own = lines[6 * group : 6 * group + 6]
        scores = [line["score"] for line in own if line["score"] is not None]
        assert (len(scores) < 6) == bool(reason)
        for line in own:
            if line["score"] is None:
                assert line["finish_reason"] == "error" and reason in line["info"]["error"]
                assert not any(line["response_mask"]) and not any(line["advantages"])
            else:
                expected = line["score"] - sum(scores) / len(scores)
                assert line["advantages"][0] == pytest.approx(expected, abs=1e-6)

    scores = [line["score"] for line in lines if line["score"] is not None]
    timeouts = sum(line["outcome"] == "timed_out" for line in lines)
    assert run.series("critic/score/mean") == [pytest.approx(sum(scores) / len(scores))]
    assert run.series("agent/timeouts") == [timeouts] and timeouts
    assert run.series("agent/errors") == [36 - len(scores) - timeouts]
    assert capfd.readouterr().err.count('raise OSError("the sandbox is down")') == 1


def test_an_episode_without_a_call_has_no_kept_ids(toy, tmp_path):
    data = rows(tmp_path, "silent", "none")
    run = toy.train(agent("as_told"), data, ONE_STEP, "rollout.n=6 rollout.top_k=8")
    lines = run.rollouts(1)
    assert {bool(line["response_ids"]) for line in lines} == {False, True}
    for line in lines:
        pairs = zip(line["response_ids"], line["kept_ids"], line["turns"], strict=True)
        assert all(token in kept for token, kept, turn in pairs if turn >= 0)


def test_a_batch_that_fails_whole_saves_and_ends(toy, tmp_path, monkeypatch):
    def update_then_break(self, batch, step):
        (tmp_path / "broken").touch()
        return update(self, batch, step)

    update, folder = workers.Actor.update, toy.folder()
    monkeypatch.setattr(workers.Actor, "update", update_then_break)
    data = rows(tmp_path, "1", extra_info={"marker": str(tmp_path / "broken")})
    more = "trainer.total_training_steps=9 trainer.save_freq=100"
    with pytest.raises(ConfigError, match="3 x The agent failed with OSError: the sandbox"):
        toy.train(agent("fails_later"), data, more, folder=folder)
    assert [path.name for path in folder.glob("global_step_*")] == ["global_step_1"]


def test_an_episode_that_a_limit_ends_scores_0_and_stays_in(toy, tmp_path):
    scorer = f"reward.custom_reward_function.path={harness.SCORERS}"
    data = rows(tmp_path, "ramble", "always chatter")
    run = toy.train(
        agent("as_told"), data, scorer, ONE_STEP, "rollout.agent.max_calls=3 rollout.n=6"
    )
    cut = [line for line in run.rollouts(1) if "cut_off_by" in line["info"]]
    assert {(line["gts"], len(turns_of(line))) for line in cut} == {
        ("ramble", 1),
        ("always chatter", 3),
    }
    for line in cut:
        assert (line["score"], line["finish_reason"]) == (0, "length") and line["response_mask"][0]
    assert cut[0]["advantages"][0] != 0
    assert run.series("agent/errors") == [0]


def test_a_cut_off_episode_is_not_right(toy, tmp_path):
    more = "rollout.n=6 algorithm.filter_groups.enable=true algorithm.filter_groups.metric=acc"
    run = toy.train(agent("as_told"), rows(tmp_path, "ramble"), ONE_STEP, more)
    assert run.series("agent/cut_off")[0] > 0
    assert run.series("reward/acc/mean") == pytest.approx(run.series("critic/score/mean"))


@pytest.mark.slow
def test_only_the_runs_own_limit_truncates_an_episode(toy, tmp_path):
    for limit, reasons in [(8, {"stop"}), (7, {"stop", "length"})]:
        run = toy.train(roomy("appends"), ONE_STEP, f"data.max_response_length={limit}")
        assert {line["finish_reason"] for line in run.rollouts(1)} == reasons


@pytest.mark.slow
def test_a_client_that_raises_on_a_reply_that_is_cut_off_does_not_escape_the_loss(toy, tmp_path):
    run = toy.train(agent("as_told"), rows(tmp_path, "always incomplete"), ONE_STEP, "rollout.n=8")
    for line in run.rollouts(1):
        is_cut = line["response_ids"][-1] not in (tiny.EOS, tiny.END)
        assert (line["score"], line["finish_reason"]) == (
            (0, "length") if is_cut else (None, "error")
        )
    assert 0 < run.series("agent/cut_off")[0] < 8


@pytest.mark.slow
def test_a_program_can_trim_its_messages(toy, tmp_path):
    for line in toy.train(agent("trims"), rows(tmp_path, "1"), ONE_STEP).rollouts(1):
        assert line["info"]["refusal"] == [400, "context_length_exceeded"] and line["score"] == 1
        (call,) = line["info"]["log"]
        assert call["prompt_tokens"] == 41 and call["total_tokens"] <= 32 + 12


def test_waits_for_the_model_are_not_timed_and_a_lost_reply_is_dropped(toy, tmp_path, monkeypatch):
    def slowly(*arguments):
        time.sleep(1)
        return complete(*arguments)

    settings = f"{agent('impatient')} {rows(tmp_path, '1')} {ONE_STEP} rollout.agent.timeout=0.9"
    plain = toy.train(rows(tmp_path, "1"), ONE_STEP)
    complete = rollout.BuiltinEngine.complete
    monkeypatch.setattr(rollout.BuiltinEngine, "complete", slowly)
    run = toy.train(settings)
    assert run.series("reward/retried/mean") == [1] and run.series("agent/calls/mean") == [1]
    assert run.responses(1) == plain.responses(1)


@pytest.mark.parametrize(
    ("truth", "words"),
    [("nan", "returned nan"), ("text", "Return a finite"), ("miscount", "2 turn_rewards after 1")],
)
def test_a_bad_result_ends_the_run(toy, tmp_path, truth, words):
    with pytest.raises(ConfigError, match=f"rows.jsonl.*{words}"):
        toy.train(agent("as_told"), rows(tmp_path, f"always {truth}"))


def test_refused_at_the_start(toy, tmp_path):
    (tmp_path / "exits.py").write_text("raise SystemExit(2)")
    (tmp_path / "dies.py").write_text("import os; os._exit(1)")
    for changes, words in [
        (f"{agent('appends')} {toy.game}", "rollout.multi_turn.enable both"),
        (f"{agent('appends')} trainer.v1.trainer_mode=colocate_async", "only with synchronous"),
        (agent("apends"), "Did you mean appends"),
        (agent("inputs"), "takes level, which is no column"),
        (agent("run", tmp_path / "missing.py"), "no file"),
        (agent("run", tmp_path / "exits.py"), "exits"),
        (agent("run", tmp_path / "dies.py"), "ends its process"),
    ]:
        with pytest.raises(ConfigError, match=words):
            toy.prepare(changes)
