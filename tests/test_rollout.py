"""What every engine must do, on the built-in one. tests/test_vllm.py has real vLLM."""

import contextlib
import json
import math
import sys
from unittest import mock

import harness
import pytest
import tiny
import torch
from engines import WITH_STOP_STRINGS, assert_ends_at_stop_strings, needs_vllm
from replay import assert_replays

import rollout
import workers
from picoverl import distributed
from picoverl.engines import vllm_setup
from picoverl.engines.stop_strings import StopStrings
from picoverl.errors import ConfigError
from picoverl.forward import cpu
from picoverl.models.source import ModelSource
from rollout import Sampling

pytestmark = pytest.mark.device


def scripted(toy, monkeypatch, script, *changes):
    """Return a run whose engine samples these tokens, with their true log-probabilities."""
    calls = []

    def sample(logits, sampling, uniform):
        token = script[len(calls)]
        calls.append(token)
        log_probs = (logits / sampling.temperature).log_softmax(-1)
        return torch.full_like(uniform, token, dtype=torch.int64), log_probs[:, token]

    monkeypatch.setattr(rollout, "sample_tokens", sample)
    return toy.train("trainer.total_training_steps=1", *changes)


A, B, AB = (tiny.TOKENS.index(token) for token in ("a", "b", "ab"))


@pytest.mark.parametrize(
    ("script", "limit", "response", "reason"),
    [
        ([7, tiny.EOS, 8], 4, [7, tiny.EOS], "stop"),
        ([7, tiny.END, 8], 4, [7, tiny.END], "stop"),
        ([7, 8, 9], 3, [7, 8, 9], "length"),
        ([7, 8, tiny.EOS], 3, [7, 8, tiny.EOS], "stop"),
        ([tiny.EOS], 3, [tiny.EOS], "stop"),
        ([A, B, tiny.EOS], 4, [A, B, tiny.EOS], "stop"),  # which would encode as [AB, EOS]
        ([tiny.PAD, 62, tiny.EOS], 4, [tiny.PAD, 62, tiny.EOS], "stop"),  # the tokenizer lacks 62
    ],
)
def test_the_trainer_sees_the_sampled_ids(toy, monkeypatch, script, limit, response, reason):
    run = scripted(toy, monkeypatch, script, f"data.max_response_length={limit}")
    for sample in run.rollouts(1):
        assert (sample["response_ids"], sample["finish_reason"]) == (response, reason)
        assert sample["response_mask"] == [1] * len(response)
    assert run.series("response_length/clip_ratio") == [reason == "length"]
    assert run.series("rollout_corr/logprob_diff_max")[0] < 1e-4


on_x86 = pytest.mark.skipif(
    torch.cuda.is_available() or not cpu.can_reorder(torch.zeros(512, 512)), reason="for x86"
)


@on_x86
def test_reordered_weights_are_renewed_for_each_generation_and_then_dropped(toy, monkeypatch):
    reorder, copies = cpu.reorder_weights, []

    def counting(model):
        reorder(model)
        copies.append(sum("forward" in vars(layer) for layer in model.modules()))

    monkeypatch.setattr(cpu, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(cpu, "reorder_weights", counting)
    run = toy.train("actor.optim.lr=1e-2")
    assert copies == [15, 0, 15, 0] and max(run.series("rollout_corr/logprob_diff_max")) < 1e-4


WAKING_AND_SLEEPING = """
import psutil, torch
from picoverl import distributed
from picoverl.forward import cpu

distributed.start(60)
for step in range(40):
    layers = torch.nn.ModuleList(torch.nn.Linear(512, 512) for _ in range(100))
    cpu.reorder_weights(layers)
    with torch.inference_mode():
        for rows in range(20 * step + 1, 20 * step + 21):
            layers[0](torch.ones(rows, 512))
    print(psutil.Process().memory_info().rss)
    del layers
distributed.exit_immediately(0)
"""


@on_x86
@pytest.mark.slow
def test_the_heap_stops_growing_though_every_generation_has_new_shapes():
    result = harness.execute([sys.executable, "-uc", WAKING_AND_SLEEPING])
    sizes = [int(line) for line in result.stdout.split()]
    assert len(sizes) == 40, result.stderr
    assert sizes[-1] < 1.5 * sizes[9], sizes


def test_ignore_eos(toy, monkeypatch):
    run = scripted(
        toy, monkeypatch, [tiny.EOS] * 3, "data.max_response_length=3 rollout.ignore_eos=true"
    )
    assert set(run.responses(1)) == {(tiny.EOS,) * 3}


def test_a_turn_ends_on_the_token_that_completes_a_stop_string(toy):
    stopped = toy.train(WITH_STOP_STRINGS)
    assert_ends_at_stop_strings(stopped, toy.train())
    assert_replays(stopped)
    with pytest.raises(ConfigError, match="rollout.stop holds an empty text"):
        toy.prepare('rollout.stop=[""]')


def test_a_stop_string_may_span_tokens_and_end_inside_one():
    words = tiny.tokenizer()
    ids = torch.tensor(words("xy ab cd", add_special_tokens=False)["input_ids"])
    cut = StopStrings(["y a"], words).cut(rollout.Response(ids, torch.zeros(len(ids)), True))
    assert words.decode(cut.ids) == "xy ab" and not cut.truncated


def test_a_stop_string_may_hold_a_line_break(toy, monkeypatch):
    script = [tiny.TOKENS.index(token) for token in "n1:\n1:abcdef"]
    run = scripted(toy, monkeypatch, script, r'rollout.stop=["\n1:"]')
    assert set(run.responses(1)) == {tuple(script[:6])}


def test_prefill(toy, tmp_path):
    begun = [{"role": "user", "content": "1+"}, {"role": "assistant", "content": "it is"}]
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [tiny.row(begun), tiny.row("2+")] * 2)

    def prompts(changes):
        run = toy.train(f"data.train_files={rows} trainer.total_training_steps=1", changes)
        return {tiny.tokenizer().decode(sample["prompt_ids"]) for sample in run.rollouts(1)}

    assert prompts("data.continue_final_message=true") == {"<s>u:1+<end>a:it is", "<s>u:2+<end>a:"}
    assert "<s>u:1+<end>a:it is<end>a:" in prompts("data.continue_final_message=false")


def test_stop_ids_come_from_either_file(tmp_path):
    folder = tiny.save(tmp_path, words=tiny.tokenizer(eos="<end>"))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": tiny.EOS}))
    assert ModelSource.read("model.path", folder).stop_ids == [tiny.EOS, tiny.END]


def test_samples_follow_the_seed_the_step_and_nothing_else(toy, tmp_path):
    data = tiny.write_rows(tmp_path / "one.jsonl", [tiny.row("1+1")])
    base = f"""data.train_files={data} data.train_batch_size=1 actor.ppo_mini_batch_size=1
        rollout.n=8 rollout.temperature=50 rollout.ignore_eos=true actor.optim.lr=0"""
    run, reseeded = toy.train(base), toy.train(base, "trainer.seed=1")
    assert len({*run.responses(1), *run.responses(2), *reseeded.responses(1)}) == 24
    torch.manual_seed(5)
    assert toy.train(base, "rollout.max_num_seqs=3").responses(2) == run.responses(2)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        (Sampling(temperature=1), [0.1, 0.6, 0.3]),
        (Sampling(temperature=0.5), [1 / 46, 36 / 46, 9 / 46]),
        (Sampling(temperature=1, top_k=2), [0, 2 / 3, 1 / 3]),
        (Sampling(temperature=1, top_p=0.7), [0, 2 / 3, 1 / 3]),
        (Sampling(temperature=1, top_p=0.5), [0, 1, 0]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_reported(sampling, expected):
    logits = torch.tensor([0.1, 0.6, 0.3]).log().expand(1000, 3)
    tokens, log_probs = rollout.sample_tokens(logits, sampling, torch.arange(1000) / 1000)
    assert (tokens.bincount(minlength=3) / 1000).tolist() == pytest.approx(expected, abs=2e-3)
    assert log_probs.tolist() == pytest.approx([math.log(expected[t]) for t in tokens], abs=1e-5)


def test_every_generation_has_the_trainers_weights_and_none_outlive_it(toy, monkeypatch):
    actors, checked = [], []
    make_actor, generate, complete = (
        workers.Actor.__init__,
        rollout.Engine.generate,
        rollout.BuiltinEngine.complete,
    )

    def checking_generate(self, *arguments):
        assert all(parameter.is_meta for parameter in self.model.parameters())
        return generate(self, *arguments)

    def checking_complete(self, *arguments):
        loaded = self.model.state_dict()
        checked.append(all(torch.equal(loaded[k], x) for k, x in actors[-1].weights(torch.float32)))
        return complete(self, *arguments)

    monkeypatch.setattr(
        workers.Actor, "__init__", lambda s, *a: actors.append(s) or make_actor(s, *a)
    )
    monkeypatch.setattr(rollout.Engine, "generate", checking_generate)
    monkeypatch.setattr(rollout.BuiltinEngine, "complete", checking_complete)
    changes = f"data.val_files={toy.data} trainer.test_freq=1 trainer.save_freq=1"
    toy.train(changes, "trainer.total_training_steps=3", folder=toy.train(changes).folder)
    assert checked == [True] * 7


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda pairs: pairs[:-1], "not sent.*lm_head"),
        (lambda pairs: [*pairs, ("extra", pairs[0][1])], "unknown tensor, extra"),
        (lambda pairs: [(name, 2 * x) for name, x in pairs], "log-probabilities differ"),
    ],
)
def test_a_bad_sync_ends_the_run(toy, monkeypatch, change, words):
    weights = workers.Actor.weights
    monkeypatch.setattr(workers.Actor, "weights", lambda *a: iter(change(list(weights(*a)))))
    with pytest.raises(RuntimeError, match=words):
        toy.train()


class SleepyLLM:
    """Imitates vLLM's sleep mode, to check the order of the calls that are made only on a GPU."""

    def __init__(self, reset_works=True):
        self.awake, self.weights, self.reset_works = {"weights", "kv_cache"}, None, reset_works

    def sleep(self, level):
        assert level == 2 and self.awake == {"weights", "kv_cache"}
        self.awake, self.weights = set(), None

    def wake_up(self, tags):
        assert not self.awake & {*tags}
        self.awake |= {*tags}

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights" and self.awake == {"weights"}
        self.weights = dict(kwargs["weights_iterator"])

    def apply_model(self, function):
        return [function(tiny.model())]

    def reset_prefix_cache(self):
        return self.reset_works


@needs_vllm  # vLLM is a stand-in here, but starting it needs the newer torch that it brings
def test_vllm_sleeps_between_generations_on_a_gpu(toy, monkeypatch):
    setup, llm = toy.prepare(), SleepyLLM()
    vllm = mock.Mock(**{"LLM.return_value": llm})
    monkeypatch.setattr(vllm_setup, "imported_for", lambda _: contextlib.nullcontext(vllm))
    monkeypatch.setattr(vllm_setup, "wake_for_shutdown", lambda _: None)
    monkeypatch.setattr(vllm_setup, "_instances", [])
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.accelerator, "empty_cache", lambda: None)
        cfg = toy.command("rollout.gpu_memory_utilization=0.3 rollout.enforce_eager=true").config
        engine = rollout.VllmEngine(cfg, setup.policy, None)
    expected = {"enable_sleep_mode": True, "gpu_memory_utilization": 0.3, "enforce_eager": True}
    assert {name: vllm.LLM.call_args.kwargs[name] for name in expected} == expected

    def complete(requests, _sampling):
        assert llm.awake == {"weights", "kv_cache"} and llm.weights
        return [rollout.Response(torch.tensor([7]), torch.zeros(1), True) for _ in requests]

    engine.complete = complete
    weights = tiny.model().state_dict().items()
    for _ in range(2):
        assert not llm.awake
        engine.generate(
            setup.prompts.batch(0), Sampling(), distributed.derive_seed(), iter(weights)
        )
    llm.reset_works = False
    with pytest.raises(RuntimeError, match="prefix cache"):
        engine.generate(setup.prompts.batch(0), Sampling(), 0, iter(weights))
