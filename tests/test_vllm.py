"""Real vLLM. Each launch holds several runs, since starting it takes longer than they do."""

import sys

import harness
import pytest
import tiny
import tiny_families
import torch
from engines import NOT_REPLAYED, VLLM, WITH_STOP_STRINGS, assert_ends_at_stop_strings, needs_vllm
from replay import Replay, assert_replays, load, policy_outputs
from transformers import AutoModelForCausalLM

from picoverl.errors import ConfigError
from picoverl.models import wrappers

pytestmark = [
    pytest.mark.device,
    needs_vllm,
]
RECENT = [name for name in tiny.RECENT if name not in NOT_REPLAYED]


@pytest.fixture(scope="module")
def one_rank(toy):
    # Longer than a cache block and than a chunk of vLLM's, and the same at every step: a stale
    # prefix cache would show.
    long = tiny.write_rows(toy.root / "long.jsonl", [tiny.row("long " * 40)] * 4)
    jobs = {
        # First, as vLLM makes its process groups once, and one of them only for experts.
        "moe": f"model.path={tiny.save(toy.root / 'moe', tiny.model('qwen3_moe'))}",
        **{name: f"model.path={toy.family(name)}" for name in RECENT},
        "grpo": f"data.train_files={long} data.max_prompt_length=256 data.val_files={toy.data} "
        "rollout.max_num_seqs=16 rollout.engine_kwargs.vllm.max_num_batched_tokens=150",
        "ppo": f"{toy.ppo} actor.ppo_max_token_len_per_gpu=45 trainer.save_freq=1",
        "misconfigured": "rollout.engine_kwargs.vllm.hf_overrides.rms_norm_eps=0.1 "
        "rollout.max_logprob_gap=9 trainer.total_training_steps=1",
        "lora": f"model.lora_adapter_path={toy.adapter} actor.fsdp_config.param_offload=true",
        "overridden": "model.override_config.rms_norm_eps=0.1 trainer.total_training_steps=1",
        "stop strings": f"{toy.ppo} {WITH_STOP_STRINGS}",
        "gemma2": f"model.path={tiny.save(toy.root / 'gemma2', tiny.model('gemma2'))}",
    }
    folders = {name: toy.folder() for name in [*jobs, "resumed from 1", "resumed from 2"]}
    for step in (1, 2):
        jobs[f"resumed from {step}"] = (
            f"{jobs['ppo']} trainer.resume_mode=resume_path "
            f"trainer.resume_from_path={folders['ppo']}/global_step_{step}"
        )
    harness.launch(1, [toy.arguments(VLLM, jobs[k], folder=folders[k]) for k in jobs], toy.root)
    return {name: harness.Run(folder) for name, folder in folders.items()}


@pytest.fixture(scope="module")
def two_ranks(toy):
    untied = tiny.save(toy.root / "untied", tiny.model("qwen3"))
    jobs = {"grpo": f"model.path={untied} actor.ppo_max_token_len_per_gpu=1", "ppo": toy.ppo}
    jobs["conversations"] = f"{toy.game} {toy.teacher}"
    return toy.launch(2, {name: f"{VLLM} {job}" for name, job in jobs.items()})


@pytest.mark.parametrize("name", ["grpo", "ppo", "gemma2", "moe", "lora", *RECENT])
def test_one_rank_replays(toy, one_rank, name):
    assert_replays(one_rank[name], toy.adapter if name == "lora" else None)


def test_stop_strings(one_rank):
    assert_ends_at_stop_strings(one_rank["stop strings"], one_rank["ppo"])


def test_vllm_gets_the_overridden_config(one_rank):
    assert one_rank["overridden"].series("rollout_corr/logprob_diff_max")[0] < 1e-4


@pytest.mark.parametrize("name", ["grpo", "ppo", "conversations"])
@pytest.mark.slow
def test_two_ranks_replay(two_ranks, name):
    assert_replays(two_ranks[name])


def test_engine_kwargs_reach_vllm_and_a_wrong_engine_shows_in_the_gap(one_rank):
    assert one_rank["misconfigured"].series("rollout_corr/logprob_diff_max")[0] > 0.1


@pytest.mark.slow
def test_an_unknown_engine_argument_is_refused_by_check(toy):
    arguments = toy.arguments("rollout.name=vllm rollout.engine_kwargs.vllm.blok_size=32 --check")
    result = harness.execute([sys.executable, "train_ppo.py", *arguments])
    assert result.returncode == 2 and "Did you mean block_size?" in result.stderr


@pytest.mark.slow
def test_samples_are_distinct_and_do_not_depend_on_the_ranks(one_rank, two_ranks):
    assert one_rank["ppo"].responses(3) == two_ranks["ppo"].responses(3)
    assert len(set(one_rank["grpo"].responses(1))) == 12


def test_responses_end_at_either_stop_id_and_only_there(one_rank):
    samples = [sample for step in (1, 2, 3) for sample in one_rank["ppo"].rollouts(step)]
    samples += [sample for step in (1, 2) for sample in one_rank["gemma2"].rollouts(step)]
    stops = {tiny.EOS, tiny.END}
    assert stops <= {sample["response_ids"][-1] for sample in samples}
    for sample in samples:
        *body, last = sample["response_ids"]
        assert not stops & set(body) and (last in stops or len(body) == 11)
        assert sample["finish_reason"] == ("stop" if last in stops else "length")


def test_greedy_validation_agrees_with_the_built_in_engine(toy, one_rank):
    key = "val-core/toy/reward/mean@1"
    own = toy.train(f"data.val_files={toy.data} trainer.val_only=true")
    assert one_rank["grpo"].series(key)[0] == own.series(key)[0]


@pytest.mark.parametrize("step", [1, 2])
def test_a_resumed_run_is_the_same_run(one_rank, step):
    resumed = one_rank[f"resumed from {step}"]
    harness.assert_same_tensors(resumed.state(), one_rank["ppo"].state())
    assert resumed.rollouts(3) == one_rank["ppo"].rollouts(3)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_tensor_parallelism(toy, ranks):
    run = toy.launch(ranks, {"": f"{VLLM} {toy.game} rollout.tensor_model_parallel_size=2"})[""]
    assert_replays(run)
    assert len(set(run.responses(1))) == 12


@pytest.mark.slow
def test_other_architectures(toy):
    families = ["qwen2", "mistral", "granite", "gpt2"]
    changes = {name: {"head_dim": 8} if name == "qwen2" else {} for name in families}
    paths = {k: tiny.save(toy.root / k, tiny.model(k, **changes[k])) for k in families}
    # vLLM runs these with transformers' own classes, which the trainer uses too.
    for name in ("smollm3", "olmo2"):
        model = tiny_families.model(name, head_dim=32)
        paths[name] = tiny.save(toy.root / name, model)
    for run in toy.launch(
        1, {k: f"{VLLM} model.path={path}" for k, path in paths.items()}
    ).values():
        Replay(run)  # which compares the engine's log-probabilities with the model's own
        assert max(run.series("rollout_corr/logprob_diff_max")) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_recent_families_in_long_conversations_and_on_two_ranks(toy, ranks):
    long = tiny.write_rows(toy.root / "longer.jsonl", [tiny.row("long " * 70)] * 4)
    job = f"{VLLM} {toy.game} data.train_files={long} data.max_prompt_length=400"
    families = ["qwen3_next", *sorted({*tiny.RECENT, *tiny.WRAPPERS} - {"qwen3_next"})]
    jobs = {name: f"{job} model.path={toy.family(name)}" for name in families}
    jobs = {name: job for name, job in jobs.items() if name not in NOT_REPLAYED}
    for run in toy.launch(ranks, jobs).values():
        assert_replays(run)


@pytest.mark.slow
def test_recent_families_under_tensor_parallelism(toy):
    job = f"{VLLM} rollout.tensor_model_parallel_size=2"
    families = ["qwen3_next", "gpt_oss", "qwen3_5", "gemma3"]  # first, one with experts
    families = [name for name in families if name not in NOT_REPLAYED]
    for run in toy.launch(2, {k: f"{job} model.path={toy.family(k)}" for k in families}).values():
        assert_replays(run)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_linear_attention_follows_the_trainer_in_bfloat16(toy, tmp_path, ranks):
    """Its heads have their published size, by which vLLM chooses a GPU's kernel."""
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.05}
    job = f"""{VLLM} model.dtype=bfloat16 actor.optim.lr=1e-2
        rollout.tensor_model_parallel_size={ranks}"""
    jobs = {}
    for name in ("qwen3_next", "qwen3_5"):
        jobs[name] = f"{job} model.path={tiny.save(tmp_path / name, tiny.model(name, **sizes))}"
    for run in toy.launch(ranks, jobs).values():
        first = load(AutoModelForCausalLM, run.config["model"]["path"])
        stale_errors = []  # of an engine that had kept its first weights
        for sample in run.rollouts(2):
            log_probs = policy_outputs(first, sample, 0.8)[0]
            stale_errors.append(log_probs - torch.tensor(sample["rollout_log_probs"]))
        update = torch.cat(stale_errors).abs().mean()
        assert max(run.series("rollout_corr/logprob_diff_mean")) < update / 5


def test_a_wrapper_whose_language_model_vllm_lacks_is_refused_at_the_start(toy, monkeypatch):
    monkeypatch.delitem(wrappers._SAME_ON_TEXT, "qwen3_vl_text")
    with pytest.raises(ConfigError, match="rollout.name: vLLM cannot"):
        toy.train(f"rollout.name=vllm model.path={toy.family('qwen3_vl')} --check")
