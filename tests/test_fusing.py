"""The fused kernels must give the eager run, and must give way to eager code when they do not."""

import copy
import signal

import harness
import pytest
import tiny
import tiny_families
import torch
from async_runs import COLOCATED, assert_replays_with_stale_tokens
from engines import VLLM
from model_checks import assert_step_is_the_models_own
from replay import assert_replays
from test_every_family import ONE_STEP, TRAINED
from torch.utils._pytree import tree_map_only

import train_ppo
from picoverl import distributed, interrupt
from picoverl.forward import fusing, head, kernels
from picoverl.forward.model import PolicyModel
from picoverl.forward.packing import Pack

pytestmark = pytest.mark.device
DEVICE = distributed.device()
FUSED = "model.fuse=true actor.entropy_coeff=0.01 actor.ppo_max_token_len_per_gpu=45"


@pytest.fixture(autouse=True)
def nothing_is_given_up(monkeypatch):
    monkeypatch.setattr(kernels, "given_up", {})
    with torch._dynamo.config.patch(disable=False):
        yield


@pytest.fixture
def compiler(monkeypatch):
    """Return a function that puts `compile(graph)` in Inductor's place."""

    def use(compile):
        torch.compiler.reset()
        monkeypatch.setattr(kernels, "_inductor", lambda graph, _inputs: compile(graph))

    yield use
    torch.compiler.reset()


@pytest.fixture
def fused_calls(monkeypatch):
    """Return a set that gains the name of each kernel that has run a compiled graph."""
    names, run_compiled = set(), kernels.Kernel.run_compiled

    def noting(kernel, *arguments):
        result = run_compiled(kernel, *arguments)
        if kernels.graphs_run:
            names.add(kernel.name)
        return result

    monkeypatch.setattr(kernels.Kernel, "run_compiled", noting)
    return names


def test_a_fused_run_replays_and_compiles_only_in_its_first_step(toy, monkeypatch, fused_calls):
    step, graphs = train_ppo.Trainer.step, []

    def counting(*arguments):
        progress = step(*arguments)
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
        return progress

    monkeypatch.setattr(train_ppo.Trainer, "step", counting)
    run = toy.train(FUSED, "trainer.total_training_steps=4 actor.use_kl_loss=true")
    assert_replays(run)
    assert graphs == [graphs[0]] * 4
    parts = {"LlamaRMSNorm", "apply_rotary_pos_emb", "the gated activation", "the head"}
    assert fused_calls == parts and not kernels.given_up


def test_only_a_gpu_fuses_by_default():
    for device, expected in (("cuda", True), ("cpu", False)):
        choices = [fusing.is_on(setting, device) for setting in (None, True, False)]
        assert choices == [expected, True, False]


@pytest.mark.slow
def test_compiled_blocks_replay(toy):
    assert_replays(toy.train("model.compile=true actor.entropy_coeff=0.01"))


def test_an_output_may_depend_on_frozen_tensors_alone(compiler):
    """In the first block under LoRA, RoPE may get queries with a gradient and keys without."""
    compiler(lambda graph: graph)
    q, k = torch.randn(3, 4, device=DEVICE, requires_grad=True), torch.randn(3, 4, device=DEVICE)
    outputs = kernels.Fused("both", lambda q, k, by: (q * by, k * by))(q, k, by=3)
    (outputs[0] * outputs[1]).sum().backward()
    torch.testing.assert_close(q.grad, 9 * k)
    assert not kernels.given_up


def test_layers_and_lengths_share_graphs_whose_width_is_a_constant(compiler):
    graphs = []
    compiler(lambda graph: graphs.append(graph) or graph)
    for tokens in (5, 16, 300):
        kernels.Kernel("the gate", gate)(*torch.randn(2, tokens, 64, device=DEVICE).unbind())
    (graph,) = graphs
    inputs = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    assert [type(x.shape[-1]) for x in inputs if isinstance(x, torch.Tensor)] == [int, int]


def test_eager_code_does_not_pass_for_a_kernel():
    with torch.compiler.set_stance("force_eager"):
        kernels.Kernel("the gate", gate)(*torch.randn(2, 5, 7, device=DEVICE))
    assert kernels.given_up == {"the gate": "torch.compile is turned off"}


# A compiler that cannot be trusted


def with_wrong_last_row(graph):
    def spoil(output):
        output = output.clone()
        output[(-1,) * (output.dim() - 1)] *= 1.5
        return output

    return lambda *inputs: tree_map_only(torch.Tensor, spoil, graph(*inputs))


def raising(_graph):
    raise OSError("no C compiler was found")


def gate(x, y):
    return torch.nn.functional.silu(x) * y


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_one_wrong_row_in_many_is_found(compiler, capsys, dtype):
    compiler(with_wrong_last_row)
    x, y = torch.randn(2, 4096, 64, device=DEVICE).to(dtype)
    assert torch.equal(kernels.Kernel("the gate", gate)(x, y), gate(x, y))
    assert "runs the gate unfused" in capsys.readouterr().err


@pytest.mark.parametrize("blind", [0.0, torch.inf])
def test_zeros_and_overflows_do_not_earn_trust(compiler, blind):
    compiler(with_wrong_last_row)
    kernel, x = kernels.Kernel("the gate", gate), torch.randn(5, 7, device=DEVICE)
    kernel(x, torch.full_like(x, blind))
    assert not kernels.given_up
    assert torch.equal(kernel(x, x + 1), gate(x, x + 1)) and kernels.given_up


def test_a_graph_that_is_compiled_later_is_compared_too(compiler):
    compilers = iter([lambda graph: graph, with_wrong_last_row])
    compiler(lambda graph: next(compilers)(graph))
    kernel, (x, y) = kernels.Kernel("the gate", gate), torch.randn(2, 5, 7, device=DEVICE)
    kernel(x, y)
    assert not kernels.given_up
    assert torch.equal(kernel(x[:1], y[:1]), gate(x[:1], y[:1]))  # torch treats a size of 1 apart


@pytest.mark.parametrize(
    "broken", [raising, pytest.param(with_wrong_last_row, marks=pytest.mark.slow)]
)
def test_a_run_falls_back_with_one_notice_for_each_part(toy, compiler, capsys, broken):
    compiler(broken)
    assert_replays(toy.train(FUSED))
    notices = [line for line in capsys.readouterr().err.splitlines() if "unfused" in line]
    assert len(notices) == len(kernels.given_up) == 4
    assert all(("no C compiler" if broken is raising else "off the eager") in x for x in notices)


def test_ctrl_c_during_compilation_drops_the_step(toy, compiler, capsys):
    def interrupted(_graph):
        signal.raise_signal(signal.SIGINT)
        raise OSError("the compiler was interrupted")

    compiler(interrupted)
    folder = toy.folder()
    with pytest.raises((interrupt.Stop, SystemExit)):
        toy.train("model.fuse=true", folder=folder)  # its step has a single micro-batch
    assert not list(folder.glob("global_step_*"))
    output = capsys.readouterr()
    assert "fused kernels" in output.out and "unfused" not in output.err


@pytest.mark.slow
def test_a_kernel_may_be_given_up_between_a_pass_and_its_recomputation(toy, compiler):
    calls = iter(range(10**6))

    def failing_later(graph):
        def run(*inputs):
            if next(calls) > 10:  # the first forward pass has 11 calls before the head's
                raise RuntimeError("a launch failed")
            return graph(*inputs)

        return run

    compiler(failing_later)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_ppo.memory, "spare_for_activations", lambda *_: 0.0)
        assert_replays(toy.train(FUSED))
    assert len(kernels.given_up) == 4


# Families, types and layouts


def outputs_and_gradients(model, dtype, is_fused):
    policy = PolicyModel(copy.deepcopy(model), temperature=0.7).to(DEVICE, dtype)
    if is_fused:
        fusing.fuse(policy)
    ids = torch.randint(64, (200,), generator=torch.Generator().manual_seed(0))
    prompt, *responses = ids.split([40, 1, 99, 60])
    outputs = policy(Pack([prompt] * 3, responses, DEVICE), ["log_probs", "entropy"])
    (outputs["log_probs"] + 0.1 * outputs["entropy"]).mean().backward()
    return {name: weight.grad.float() for name, weight in policy.named_parameters()}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text"])
def test_in_half_precision_fusing_loses_no_accuracy(family, dtype):
    model = tiny.model(family)
    exact = outputs_and_gradients(model, torch.float32, is_fused=False)
    eager, fused = (
        harness.relative_error(outputs_and_gradients(model, dtype, is_fused), exact)
        for is_fused in (False, True)
    )
    assert fused < 1.5 * eager and not kernels.given_up


@pytest.mark.slow
def test_the_fused_head_equals_its_definition(monkeypatch, fused_calls):
    monkeypatch.setitem(head.CHUNK_LOGITS, DEVICE.type, 7 * 24)
    model = tiny.model("phi", final_logit_softcapping=2.0).to(DEVICE)
    fusing.fuse(model)
    options = head.HeadOptions(["sum_pi_squared"], temperature=0.6, top_k=3, top_among=50)
    hidden = torch.randn(7, 32, device=DEVICE, requires_grad=True)
    for candidates in (0, 3):
        ids = torch.randint(64, (7, 1 + candidates), device=DEVICE)
        ids[0] = 5
        expected = head.token_statistics(head.head_logits(model, hidden), ids, options)
        actual = head.chunked_statistics(model, hidden, ids, options)
        torch.testing.assert_close(actual, expected)
        names = ("log_probs", "log_probs_at_top", "entropy", "sum_pi_squared")
        weights = [torch.randn_like(actual[name]) for name in names]
        inputs = [hidden, *model.lm_head.parameters()]
        torch.testing.assert_close(
            torch.autograd.grad([actual[name] for name in names], inputs, weights),
            torch.autograd.grad([expected[name] for name in names], inputs, weights),
        )
    assert fused_calls == {"the head"} and not kernels.given_up


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_next", "gpt_oss", "gemma3"])
def test_mixtures_hybrids_and_wrappers_replay(toy, family, fused_calls):
    assert_replays(toy.train(FUSED, f"model.path={toy.family(family)}"))
    assert len(fused_calls) >= 4 and not kernels.given_up


@pytest.mark.slow
@pytest.mark.parametrize("family", TRAINED)
def test_every_family_takes_its_own_step(toy, tmp_path, compiler, family):
    """Only the tracing depends on the family, so the graphs are run as they are."""
    compiler(lambda graph: graph)
    model = tiny_families.model(family)
    run = toy.train(ONE_STEP, f"model.path={tiny.save(tmp_path, model)} model.fuse=true")
    assert_step_is_the_models_own(run, model)
    assert not kernels.given_up


COMBINED = {
    "PPO": lambda toy: toy.ppo,
    "LoRA": lambda toy: f"model.lora_adapter_path={toy.adapter} actor.use_kl_loss=true",
    "a teacher": lambda toy: toy.teacher,
    "top-k": lambda _: "rollout.top_k=5",
    "offloading": lambda _: "model.enable_activation_offload=true",
    "compiled blocks": lambda _: "model.compile=true",
    "vLLM": lambda _: VLLM,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", COMBINED)
def test_it_combines_with(toy, name, fused_calls):
    run = toy.train(FUSED, COMBINED[name](toy))
    assert_replays(run, toy.adapter if name == "LoRA" else None)
    assert fused_calls and not kernels.given_up


@pytest.mark.slow
def test_an_asynchronous_run_replays(toy, fused_calls):
    assert_replays_with_stale_tokens(toy.train(FUSED, COLOCATED))
    assert fused_calls and not kernels.given_up


@pytest.mark.slow
def test_two_ranks_replay_and_resume(toy):
    common = f"{FUSED} trainer.save_freq=1 actor.optim.lr_scheduler_type=constant"
    split = f"{common} model_engine=torchtitan actor.torchtitan"
    jobs = {
        "FSDP": common,
        "sequence": f"{common} actor.ulysses_sequence_parallel_size=2",
        "tensor": f"{split}.tensor_parallel_size=2 model.path={toy.family('qwen3')}",
        "expert": f"{split}.expert_parallel_size=2 model.path={toy.family('qwen3_moe')}",
    }
    runs = {name: harness.Run(toy.folder()) for name in jobs}
    arguments = [toy.arguments(jobs[name], folder=runs[name].folder) for name in jobs]
    assert "unfused" not in harness.launch(2, arguments, toy.root).stderr
    for run in runs.values():
        assert_replays(run)
    checkpoint = runs["FSDP"].folder / "global_step_1"
    resume = f"{common} trainer.resume_mode=resume_path trainer.resume_from_path={checkpoint}"
    resumed = toy.launch(2, {"resumed": resume})["resumed"]
    harness.assert_same_tensors(resumed.state(), runs["FSDP"].state())
