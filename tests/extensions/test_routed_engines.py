"""Under R3, the actor takes the engine's experts. See routed_jobs.py for how that shows."""

import harness
import pytest
import routed_jobs
import tiny
import torch
from async_runs import COLOCATED, SEPARATE, resumed_from
from engines import VLLM, WITH_STOP_STRINGS, needs_vllm
from replay import assert_replays, load
from transformers import AutoModelForCausalLM

from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError

R3 = """model_engine=megatron actor.megatron.router_replay.mode=R3
    rollout.enable_rollout_routing_replay=true"""
KWARGS = "rollout.engine_kwargs.vllm"
GAP = "rollout_corr/logprob_diff_max"


@pytest.fixture(scope="module")
def r3(toy):
    """R3 on a model whose second layer of four is dense."""
    model = tiny.model("qwen3_moe", num_hidden_layers=4, mlp_only_layers=[1])
    return f"{R3} model.path={tiny.save(toy.root / 'partly-dense', model)}"


def launch(toy, ranks, jobs, folders=None):
    """`jobs` maps names to overrides, which may begin with a function of routed_jobs.py."""
    folders = {name: toy.folder() for name in jobs} | (folders or {})
    all_arguments = []
    for name, job in jobs.items():
        first, *others = job.split()
        if "=" in first:
            all_arguments.append(toy.arguments(job, folder=folders[name]))
        else:
            all_arguments.append([first, *toy.arguments(*others, folder=folders[name])])
    harness.launch(ranks, all_arguments, toy.root, script="routed_jobs.py")
    return {name: harness.Run(folder) for name, folder in folders.items()}


def plain_experts(model, ids):
    """Return [tokens, routers, k] by the model's own forward pass, with the experts sorted."""
    logits = model(ids[None], output_router_logits=True).router_logits
    return torch.stack(logits, 1).topk(model.config.num_experts_per_tok).indices.sort().values


def assert_each_token_has_the_experts_of_its_version(run):
    versions = []
    paused_with_other_experts = 0
    for step in range(1, run.config["trainer"]["total_training_steps"] + 1):
        weights, batch = torch.load(run.folder / f"batch-{step}", weights_only=False)
        versions.append(load(AutoModelForCausalLM, run.config["model"]["path"]))
        versions[-1].load_state_dict(weights)
        for row, (of_prompt, of_response) in enumerate(batch.experts):
            ids = torch.cat([batch.prompts[row].ids, batch.response(row)[:-1]])
            by_version = torch.stack([plain_experts(model, ids) for model in versions])
            of_tokens = batch.policy_versions[row, : batch.lengths[row]].long()
            of_inputs = torch.cat([of_tokens[:1].expand(len(of_prompt)), of_tokens])
            expected = by_version[of_inputs, torch.arange(len(ids))]
            assert torch.equal(torch.cat([of_prompt, of_response]).long().sort().values, expected)
            paused_with_other_experts += not torch.equal(expected, by_version[of_tokens[-1]])
    assert paused_with_other_experts


# The built-in engine


def test_conversations_take_the_experts_of_the_built_in_engine(toy, r3):
    with routed_jobs.misrouting():
        assert_replays(toy.train(r3, toy.game, "trainer.total_training_steps=1"))


@pytest.mark.slow
def test_dynamic_sampling_and_stored_rollouts_keep_the_experts(toy, r3, tmp_path):
    job = f"""{r3} algorithm.filter_groups.enable=true trainer.total_training_steps=1
        skip.rollout.enable=true skip.rollout.steps=[1] skip.rollout.dump_dir={tmp_path}"""
    with routed_jobs.misrouting():
        stored, loaded = toy.train(job), toy.train(job)
    assert loaded.series("skip/loaded") == [1]
    assert_replays(stored)
    assert_replays(loaded)


@pytest.mark.slow
def test_samples_in_flight_start_again_if_they_have_no_experts(toy, r3, capfd):
    without = f"{r3} actor.megatron.router_replay.mode=disabled"
    without += " rollout.enable_rollout_routing_replay=false"
    first = toy.train(without, COLOCATED, "trainer.save_freq=2")
    with routed_jobs.misrouting(), routed_jobs.saving_batches():
        resumed = toy.train(r3, COLOCATED, resumed_from(first, 2))
    assert "Changed: rollout.enable_rollout_routing_replay" in capfd.readouterr().err
    _, batch = torch.load(resumed.folder / "batch-3", weights_only=False)
    assert all(batch.experts)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ("rollout.name=sglang rollout.server_urls=[http://127.0.0.1:9]", "R3 needs the engine's"),
        ("rollout.name=vllm rollout.server_urls=[http://127.0.0.1:9]", "R3 needs the engine's"),
        ("data.messages_key=prompt", "R3 needs sampled responses"),
        pytest.param(
            f"rollout.name=vllm {KWARGS}.enable_prefix_caching=false",
            "enable_prefix_caching is decided by router_replay",
            marks=[pytest.mark.slow, needs_vllm],
        ),
    ],
)
def test_an_engine_that_cannot_report_is_refused(toy, r3, changes, words):
    with pytest.raises(ConfigError, match=words):
        toy.prepare(r3, changes, "--check")


# vLLM


@pytest.fixture(scope="module")
def one_rank(toy, r3):
    long = tiny.write_rows(toy.root / "routed.jsonl", [tiny.row("long " * 20)] * 4)
    spoiled = f"{VLLM} {r3} rollout.max_logprob_gap=9 trainer.total_training_steps=1"
    asynchronous = toy.folder()
    jobs = {
        "plain": f"{VLLM} {r3} data.val_files={toy.data}",
        "shifted by a token": f"shifted:0 {spoiled}",
        "shifted by a layer": f"shifted:1 {spoiled}",
        "stop strings": f"""{VLLM} {r3} {WITH_STOP_STRINGS} rollout.ignore_eos=true
            data.max_response_length=40""",
        "conversations": f"{VLLM} {r3} {toy.game}",
        "async": f"{VLLM} {r3} {COLOCATED} trainer.save_freq=2",
        "resumed": f"{VLLM} {r3} {COLOCATED} {resumed_from(harness.Run(asynchronous), 2)}",
        # The samples share the blocks of a prompt that comes in chunks, and overflow the cache.
        "small cache": f"""preempted {VLLM} {r3} data.train_files={long} rollout.ignore_eos=true
            data.max_prompt_length=128 data.max_response_length=40 rollout.max_num_seqs=16
            rollout.max_num_batched_tokens=70 {KWARGS}.block_size=32
            {KWARGS}.num_gpu_blocks_override=16""",
        "lora": f"{VLLM} {r3} model.lora_rank=2 model.target_modules=[q_proj,v_proj]",
        "hybrid": f"{VLLM} {R3} model.path={toy.family('qwen3_next')}",
        "gpt_oss": f"{VLLM} {R3} model.path={toy.family('gpt_oss')}",
    }
    return launch(toy, 1, jobs, {"async": asynchronous})


@needs_vllm
@pytest.mark.device
@pytest.mark.slow
class TestVllm:
    @pytest.mark.parametrize(
        "name", ["plain", "stop strings", "conversations", "small cache", "hybrid", "gpt_oss"]
    )
    def test_the_actor_takes_the_experts(self, one_rank, name):
        assert_replays(one_rank[name])

    def test_the_experts_are_those_under_the_adapter(self, one_rank):
        assert max(one_rank["lora"].series(GAP)) < 1e-4

    @pytest.mark.parametrize("name", ["shifted by a token", "shifted by a layer"])
    def test_shifted_experts_would_show(self, one_rank, name):
        assert one_rank["plain"].series(GAP)[0] < 1e-4
        assert one_rank[name].series(GAP)[0] > 0.1

    def test_a_paused_sample_keeps_its_earlier_experts(self, one_rank):
        assert_each_token_has_the_experts_of_its_version(one_rank["async"])

    def test_a_checkpoint_keeps_the_experts_in_flight(self, one_rank):
        harness.assert_same_tensors(one_rank["resumed"].state(), one_rank["async"].state())

    def test_two_ranks(self, toy, r3):
        jobs = {"plain": f"{VLLM} {r3} actor.megatron.expert_model_parallel_size=2"}
        assert_replays(launch(toy, 2, jobs)["plain"])

    def test_tensor_parallelism(self, toy, r3):
        jobs = {"split": f"{VLLM} {r3} {toy.game} rollout.tensor_model_parallel_size=2"}
        assert_replays(launch(toy, 2, jobs)["split"])

    def test_a_separate_generating_rank(self, toy, r3):
        run = launch(toy, 2, {"separate": f"{VLLM} {r3} {SEPARATE}"})["separate"]
        assert_each_token_has_the_experts_of_its_version(run)


@pytest.mark.skipif(vllm_setup.release() < (0, 34), reason="a CPU takes vLLM's older runner")
@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_the_runner_that_a_gpu_uses(toy, r3, ranks):
    """Every response meets a stop string early, so the last is aborted with a pass in flight."""
    stops = ",".join(f"'{token}'" for token in tiny.TOKENS if token.isalnum())
    job = f"""a_pass_ahead {VLLM} {r3} rollout.tensor_model_parallel_size={ranks} rollout.n=2
        data.train_batch_size=2 actor.ppo_mini_batch_size=2 rollout.stop=[{stops}]"""
    assert_replays(launch(toy, ranks, {"job": job})["job"])
