"""The adapter reaches each engine unmerged, and alone."""

import contextlib
import itertools
import re

import harness
import peft
import pytest
import test_media
import tiny
import tiny_families
import torch
from async_runs import COLOCATED, SEPARATE, assert_replays_with_stale_tokens, resumed_from
from engines import NOT_REPLAYED, ON_GPU, VLLM, needs_vllm
from replay import assert_replays, load, load_policy, policy_outputs
from servers import Sglang, picoverl_serve, sglang
from transformers import AutoModelForCausalLM

import rollout
import train_ppo
from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError

pytestmark = pytest.mark.device

TESTS = str(harness.ROOT / "tests")
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
ATTENTION = ["q_proj", "o_proj"]
# What loaded adapters may have: other ranks and scales in some layers.
PATTERNS = {"rank_pattern": {"k_proj": 9}, "alpha_pattern": {"up_proj": 2}, "use_rslora": True}


def adapter_for(path, folder, **options):
    """Save an adapter that already changes the model at `path`."""
    options = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options
    torch.manual_seed(0)
    model = peft.get_peft_model(load(AutoModelForCausalLM, path), peft.LoraConfig(**options))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    return folder


def with_adapter(path, adapter):
    return f"model.path={path} model.lora_adapter_path={adapter}"


# In bfloat16


@pytest.fixture(scope="module")
def faint(toy):
    """A model, and an adapter that changes it greatly and that a bfloat16 merge rounds to nothing.

    The MLP's features come in equal pairs, whose weights in down_proj are 96 and -96 and cancel.
    """
    model = tiny.model()
    for layer in model.model.layers:
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight.data[1::2] = projection.weight.data[0::2]
        layer.mlp.down_proj.weight.data[:, 0::2] = 96
        layer.mlp.down_proj.weight.data[:, 1::2] = -96
    path = tiny.save(toy.root / "faint", model.bfloat16())

    settings = peft.LoraConfig(r=1, lora_alpha=1, target_modules=["down_proj"])
    adapted = peft.get_peft_model(load(AutoModelForCausalLM, path), settings)
    torch.manual_seed(0)
    for name, parameter in adapted.named_parameters():
        if "lora_" in name:
            torch.nn.init.uniform_(parameter, -0.49, 0.49)
    adapted.save_pretrained(toy.root / "faint-adapter")
    merged = adapted.merge_and_unload().bfloat16()
    harness.assert_same_tensors(merged.state_dict(), model.state_dict())
    adapter = toy.root / "faint-adapter"
    return f"""{with_adapter(path, adapter)} model.dtype=bfloat16 rollout.max_logprob_gap=9
        trainer.total_training_steps=1"""


def gap_to_the_unmerged_model(run):
    model = load_policy(run.config, run.config["model"]["lora_adapter_path"])
    gaps = []
    for sample in run.rollouts(1):
        expected, _ = policy_outputs(model, sample, run.config["rollout"]["temperature"])
        gaps.append(torch.tensor(sample["rollout_log_probs"]) - expected.detach())
    return float(torch.cat(gaps).abs().mean())


def assert_only_the_unmerged_run_follows(unmerged, merged):
    gaps = gap_to_the_unmerged_model(unmerged), gap_to_the_unmerged_model(merged)
    print("gaps", gaps)
    assert gaps[0] < 0.03 and gaps[1] > 0.2


def test_the_built_in_engine_follows_an_adapter_that_a_merge_would_lose(toy, faint):
    merged = toy.train(faint, "model.lora.merge=true")
    assert_only_the_unmerged_run_follows(toy.train(faint), merged)


# What is sent


@pytest.fixture
def gathered_bytes(monkeypatch):
    """The bytes that the trainer gathers for each rollout."""
    counts, generate = [], rollout.Engine.generate

    def counting(self, prompts, sampling, seed, weights):
        weights = list(weights)
        counts.append(sum(tensor.nbytes for _, tensor in weights))
        return generate(self, prompts, sampling, seed, iter(weights))

    monkeypatch.setattr(rollout.Engine, "generate", counting)
    return counts


BASE_BYTES = sum(tensor.nbytes for tensor in tiny.model().state_dict().values())
ADAPTER_BYTES = 4 * 2 * 3 * ((32 + 128) + (48 + 32))  # 2 blocks; rank 3; q_proj and down_proj


def test_a_step_sends_only_the_adapter(toy, gathered_bytes):
    changes = "actor.fsdp_config.param_offload=true trainer.total_training_steps=3"
    run = toy.train(f"model.lora_adapter_path={toy.adapter}", changes)
    assert gathered_bytes == [BASE_BYTES + ADAPTER_BYTES, ADAPTER_BYTES, ADAPTER_BYTES]
    assert_replays(run, toy.adapter)


@pytest.mark.slow
def test_a_forks_engine_gets_merged_weights(toy, monkeypatch, gathered_bytes, capsys):
    names = vars(rollout).copy()
    added = harness.code_in("forking.md", "class PlainEngine").partition(" ENGINES:")[0]
    exec("\n".join(line[1:] for line in added.splitlines()[1:]), names)
    monkeypatch.setitem(rollout.ENGINES, "plain", names["PlainEngine"])
    run = toy.train(f"model.lora_adapter_path={toy.adapter} rollout.name=plain")
    assert_replays(run, toy.adapter)
    assert gathered_bytes == [BASE_BYTES] * 2
    assert "PlainEngine gets the adapter merged" in capsys.readouterr().err


@pytest.mark.slow
def test_a_fork_may_send_merged_weights_at_any_step(toy, monkeypatch):
    own, calls = train_ppo.Trainer.engine_weights, itertools.count()

    def merged_at_step_two(self):
        return self.actor.weights(self.engine.dtype) if next(calls) == 1 else own(self)

    monkeypatch.setattr(train_ppo.Trainer, "engine_weights", merged_at_step_two)
    run = toy.train(f"model.lora_adapter_path={toy.adapter} trainer.total_training_steps=3")
    assert_replays(run, toy.adapter)


# Whole runs, by the engine and the number of ranks


@pytest.fixture(scope="module")
def cases(toy):
    """By name: a model, and the adapter to start from."""
    moe = tiny.save(toy.root / "lora-moe", tiny.model("qwen3_moe"))
    linear = [*ATTENTION, "in_proj_qkvz", "out_proj"]
    options = {
        # First, as vLLM makes its process groups once, and one of them only for experts.
        "experts": (moe, {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
        "beside experts": (moe, {"target_modules": ATTENTION}),
        "patterns": (toy.model, PATTERNS),
        "another base": (tiny.save(toy.root / "lora-other", tiny.model(seed=7)), PATTERNS),
        "gpt2": (tiny.save(toy.root / "lora-gpt2", tiny.model("gpt2")), {"fan_in_fan_out": True}),
        "glm4": (tiny.save(toy.root / "lora-glm4", tiny_families.model("glm4", head_dim=32)), {}),
        "z alone": (toy.family("qwen3_5"), {"target_modules": ["in_proj_z", "in_proj_a"]}),
        "qwen3_5": (toy.family("qwen3_5"), {}),
        "qwen3_next": (toy.family("qwen3_next"), {"target_modules": linear}),
        "gpt_oss": (toy.family("gpt_oss"), {"target_modules": ATTENTION}),
        "gemma3": (toy.family("gemma3"), {"exclude_modules": ".*vision.*"}),
    }
    return {
        name: (path, adapter_for(path, toy.root / f"lora-{number}", **more))
        for number, (name, (path, more)) in enumerate(options.items())
    }


CASES = [
    "experts",
    "beside experts",
    "patterns",
    "another base",
    "gpt2",
    "glm4",
    "z alone",
    *tiny.RECENT,
]
if ON_GPU:
    CASES = [name for name in CASES if name not in {"z alone", *NOT_REPLAYED}]
ENGINES = {
    "hf": (1, ""),
    "hf on two ranks": (2, ""),
    "vllm": (1, VLLM),
    "vllm on two ranks": (2, VLLM),
    "vllm split in two": (2, f"{VLLM} rollout.tensor_model_parallel_size=2"),
}


@pytest.fixture(scope="module", params=ENGINES)
def runs(request, toy, cases, faint):
    """All runs on one engine share a process, and a vLLM instance where they can, as in a sweep."""
    ranks, engine = ENGINES[request.param]
    if engine and vllm_setup.version() is None:
        pytest.skip("vLLM is not installed")
    common = f"actor.use_kl_loss=true trainer.save_freq=1 data.val_files={toy.data}"
    jobs = {name: f"{with_adapter(*cases[name])} {common}" for name in CASES}
    jobs["conversations"] = f"{jobs['patterns']} {toy.game}"
    jobs["colocated"] = f"{jobs['patterns']} {COLOCATED}"
    jobs |= {"faint": faint, "faint, merged": f"{faint} model.lora.merge=true"}
    runs = {name: harness.Run(toy.folder()) for name in jobs}
    for name in ("experts", "patterns"):
        jobs[f"{name}, resumed"] = f"{jobs[name]} {resumed_from(runs[name], 1)}"
        runs[f"{name}, resumed"] = harness.Run(toy.folder())
    arguments = [toy.arguments(engine, jobs[name], folder=runs[name].folder) for name in jobs]
    result = harness.launch(ranks, arguments, toy.root)
    return runs | {"notes": result.stderr, "is vllm": bool(engine)}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_run_replays(runs, cases, name):
    assert_replays(runs[name], cases[name][1])


@pytest.mark.slow
def test_conversations_and_paused_samples_replay(runs, cases):
    assert_replays(runs["conversations"], cases["patterns"][1])
    assert_replays_with_stale_tokens(runs["colocated"], cases["patterns"][1], is_carried=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["experts", "patterns"])
def test_a_run_resumes_exactly(runs, name):
    harness.assert_same_tensors(runs[f"{name}, resumed"].state(), runs[name].state())
    assert runs[f"{name}, resumed"].rollouts(2) == runs[name].rollouts(2)


@pytest.mark.slow
def test_each_engine_follows_an_adapter_that_a_merge_would_lose(runs):
    assert_only_the_unmerged_run_follows(runs["faint"], runs["faint, merged"])


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="there each run has its own process, and float32 is all merged")
def test_a_run_names_the_linear_layers_that_it_merges(runs):
    named = re.findall(r"cannot adapt \d+ layers \((.*?)\)", runs["notes"])
    on_vllm = ["c_attn, c_fc, c_proj", "gate_up_proj", "in_proj_z", "in_proj_qkvz"]
    assert named == (on_vllm if runs["is vllm"] else [])


@needs_vllm
@pytest.mark.slow
def test_vllm_adapts_a_decoder_beside_merged_towers(toy):
    run = harness.Run(toy.folder())
    job = f"{test_media.job(toy)} {VLLM} model.lora_rank=2 actor.optim.lr=3e-2"
    notes = harness.launch(1, [toy.arguments(job, folder=run.folder)], toy.root).stderr
    (note,) = [line for line in notes.splitlines() if "cannot adapt" in line]
    assert "fc1" in note and "gate_proj" not in note  # the tower's, and the decoder's
    assert max(run.series("rollout_corr/logprob_diff_max")) < 1e-4


# Prints the bytes of each sync. After the first job, vLLM loses its weights in sleep, as on a GPU.
COUNTING = """
import json, sys, harness, rollout
from pathlib import Path
from picoverl import distributed
from picoverl.extensions.asynchronous.bridge import Bridge

def counted(function):
    def counting(self, weights):
        weights = list(weights)
        print("bytes", sum(tensor.nbytes for _, tensor in weights), flush=True)
        return function(self, iter(weights))
    return counting

def discard(self):
    self.llm.apply_model(lambda model: [weight.data.zero_() for weight in model.parameters()])

is_separate, *arguments = json.loads(Path(sys.argv[1]).read_text())
if is_separate:
    Bridge.send_weights = counted(Bridge.send_weights)
else:
    rollout.Engine.awake = counted(rollout.Engine.awake)
with distributed.exiting_together():
    harness.train(arguments[0])
    for job in arguments[1:]:
        rollout.VllmEngine.sleep = discard
        rollout.VllmEngine.can_sleep = property(lambda _: True, lambda *_: None)
        rollout.VllmEngine.start = lambda _: rollout.vllm_setup._instances[0][1]
        harness.train(job)
"""


def sent_bytes(toy, tmp_path, ranks, *jobs):
    """Run the jobs in one launch. Return the runs, and the bytes that each rollout was sent."""
    runs = [harness.Run(toy.folder()) for _ in jobs]
    arguments = [toy.arguments(job, folder=run.folder) for job, run in zip(jobs, runs, strict=True)]
    harness.write_json(tmp_path / "jobs.json", [ranks > 1, *arguments])
    (tmp_path / "counting.py").write_text(f"import sys; sys.path[0] = {TESTS!r}{COUNTING}")
    command = harness.torchrun_command(ranks, tmp_path / "counting.py", tmp_path / "jobs.json")
    result = harness.execute(command)
    assert result.returncode == 0, result.stderr[-6000:]
    return runs, [int(count) for count in re.findall(r"^bytes (\d+)", result.stdout, re.M)]


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["", pytest.param(VLLM, marks=needs_vllm)], ids=["hf", "vllm"])
def test_only_the_adapter_crosses_the_bridge(toy, tmp_path, engine):
    job = f"model.lora_adapter_path={toy.adapter} {SEPARATE} {engine} trainer.save_freq=2"
    (run,), counts = sent_bytes(toy, tmp_path, 2, job)
    assert counts == [0, BASE_BYTES + ADAPTER_BYTES] + [ADAPTER_BYTES] * (len(counts) - 2)
    assert len(counts) > 3
    assert_replays_with_stale_tokens(run, toy.adapter, is_carried=False)
    (resumed,), _ = sent_bytes(toy, tmp_path, 2, f"{job} {resumed_from(run, 2)}")
    assert resumed.rollouts(4) == run.rollouts(4)


@needs_vllm
@pytest.mark.slow
def test_vllm_is_sent_the_base_again_only_after_it_has_discarded_it(toy, tmp_path):
    job = f"model.lora_adapter_path={toy.adapter} {VLLM}"
    runs, counts = sent_bytes(toy, tmp_path, 1, job, job)
    whole = BASE_BYTES + ADAPTER_BYTES
    assert counts == [whole, ADAPTER_BYTES, whole, whole]
    for run in runs:
        assert_replays(run, toy.adapter)


# Servers


@pytest.mark.slow
def test_a_server_reads_the_base_once_and_then_only_adapters(toy):
    server = Sglang(toy.model, max_lora_rank=8)
    with sglang(server) as settings:
        run = toy.train(settings, f"model.lora_adapter_path={toy.adapter}")
    assert_replays(run, toy.adapter)
    assert server.bytes_read[0] > 0.9 * BASE_BYTES  # a file has no copy of the tied head
    assert server.bytes_read[1:] == [ADAPTER_BYTES] * 5  # three trials, and two steps
    assert not server.adapted and not list(run.folder.glob(".weights*"))


@pytest.mark.parametrize(("limit", "words"), [(None, "no LoRA adapters"), (8, "up to rank 8")])
def test_the_check_refuses_a_server_that_cannot_take_the_adapter(toy, limit, words):
    with sglang(Sglang(toy.model, max_lora_rank=limit)) as settings:
        fix = "--enable-lora --max-lora-rank 16 .*model.lora.merge=true"
        with pytest.raises(ConfigError, match=f"{words}.*{fix}"):
            toy.prepare(settings, "model.lora_rank=9")
        toy.prepare(settings, "model.lora_rank=9 model.lora.merge=true")


@contextlib.contextmanager
def served(path, options):
    with picoverl_serve(path, options) as (_, port):
        yield f"rollout.name=vllm rollout.server_urls=[http://127.0.0.1:{port}]"


@needs_vllm
@pytest.mark.slow
def test_runs_through_vllm_serve_replay(toy, cases):
    adapter = cases["patterns"][1]
    with served(toy.model, "--enable-lora") as settings:
        for name in ("patterns", "another base"):
            run = toy.train(settings, with_adapter(*cases[name]), f"data.val_files={toy.data}")
            assert_replays(run, cases[name][1])
        job = f"{settings} {with_adapter(*cases['patterns'])}"
        assert_replays(toy.train(job, "model.lora.merge=true"), adapter)
        runs = toy.launch(2, {"game": f"{job} {toy.game}", "separate": f"{job} {SEPARATE}"})
        assert_replays(runs["game"], adapter)
        assert_replays_with_stale_tokens(runs["separate"], adapter, is_carried=False)
        with pytest.raises(ConfigError, match="up to rank 16.*--max-lora-rank 32"):
            toy.prepare(settings, "model.lora_rank=17")


@needs_vllm
@pytest.mark.slow
def test_vllm_serve_follows_a_faint_adapter_and_may_ignore_no_layer(toy, faint):
    options = "--dtype bfloat16 --enable-lora --lora-target-modules down_proj"
    with served(toy.root / "faint", options) as settings:
        merged = toy.train(settings, faint, "model.lora.merge=true")
        assert_only_the_unmerged_run_follows(toy.train(settings, faint), merged)
        with pytest.raises(ConfigError, match="ignores the adapter on self_attn.q_proj"):
            toy.train(settings, f"model.lora_adapter_path={toy.adapter} model.dtype=bfloat16")
