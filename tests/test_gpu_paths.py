"""Test, without a GPU, the code that only a real-sized run on GPUs reaches.

A stand-in for a CUDA function is bound to the real function's signature. docs/design.md lists the
paths that only a GPU takes.
"""

import contextlib
import importlib
import os
import signal
import sys
import tomllib
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import harness
import pytest
import tiny
import torch
import torch.distributed as dist
from engines import needs_vllm
from safetensors.torch import load_file
from torch.distributed.launcher import LaunchConfig
from torch.distributed.tensor import DTensor

import rollout
from benchmarks import estimates, fake_tensors
from picoverl import distributed, interrupt
from picoverl.cli import commands, doctor
from picoverl.engines import decoding, vllm_setup
from picoverl.errors import ConfigError
from picoverl.forward import attention
from picoverl.forward.model import PolicyModel
from picoverl.forward.packing import Segment
from picoverl.metrics import timing
from picoverl.models import offload
from picoverl.run import checkpoints, memory
from scripts import install

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="these stand in for a GPU")
CPU = torch.device("cpu")


class OnGpu(torch.Tensor):
    is_cuda = True


@pytest.fixture
def cuda(monkeypatch):
    """Return a function that sets what the device's functions return, and gives the mocks."""

    def returning(**results):
        mocks = {}
        for name, result in results.items():
            is_about_the_card = name.startswith(("is_", "device_", "get_device_"))
            module = torch.cuda if is_about_the_card else torch.accelerator
            mocks[name] = mock.create_autospec(getattr(module, name), return_value=result)
            monkeypatch.setattr(module, name, mocks[name])
        return SimpleNamespace(**mocks)

    return returning


# Estimating and measuring memory


def test_check_refuses_what_vllm_would(monkeypatch):
    def refusal(size, settings=""):
        try:
            memory.check_vllm_memory(estimates.setup_of(size, 8, settings))
        except ConfigError as error:
            return str(error)

    assert refusal("7B") is None
    assert "one request take 15 GB" in refusal("7B", "rollout.gpu_memory_utilization=0.05")
    assert "the trainer holds" in refusal("30B-A3B") and "one request" in refusal("30B-A3B")
    assert refusal("30B-A3B", f"{estimates.OFFLOAD} {estimates.TENSOR}=2") is None
    assert memory.estimate(estimates.setup_of("7B", 8, ""), "vllm").generating == 40 * 2**30
    monkeypatch.setenv("PICOVERL_GPU_GB", "180")
    assert refusal("30B-A3B") is None


@needs_vllm
def test_the_command_gives_that_refusal(toy, tmp_path):
    estimates.source_of("7B", 0).config.save_pretrained(tmp_path)
    job = f"""model.path={tmp_path} model.tokenizer_path={toy.model} trainer.n_gpus_per_node=8
        rollout.name=vllm rollout.gpu_memory_utilization=0.05 --check"""
    with pytest.raises(ConfigError, match="rollout.gpu_memory_utilization gives vLLM 4 GB"):
        toy.train(job)


@pytest.mark.slow
@pytest.mark.parametrize("job", fake_tensors.JOBS, ids=range(len(fake_tensors.JOBS)))
def test_the_estimate_is_near_the_updates_peak(job):
    _, peak, estimate = fake_tensors.alone(fake_tensors.measure, *job)
    assert estimate == pytest.approx(peak, rel=0.2)


def test_the_memory_metric_leaves_vllms_pool_out(cuda, monkeypatch):
    cuda(is_available=True, max_memory_allocated=70 * 2**30)
    pool = SimpleNamespace(instance=SimpleNamespace(get_current_usage=lambda: 40 * 2**30))
    module = SimpleNamespace(CuMemAllocator=pool)
    monkeypatch.setitem(sys.modules, "vllm.device_allocator.cumem", module)
    assert timing.step_metrics(1, 1)["perf/max_memory_allocated_gb"] == 30


def test_the_clock_waits_for_the_gpu(cuda):
    calls = cuda(is_available=True, synchronize=None)
    timing.now()
    assert calls.synchronize.call_count == 1


def test_the_gpu_is_asked_for_its_size(cuda):
    cuda(is_available=True, get_device_properties=SimpleNamespace(total_memory=24))
    assert memory.card_bytes() == 24


# Saving memory


def test_a_gpus_activations_wait_in_pinned_memory():
    activation = torch.ones(3, requires_grad=True).as_subclass(OnGpu)
    with mock.patch.object(torch, "empty_like", return_value=torch.zeros(3)) as empty:
        assert offload._fetch(offload._send_away(activation)).tolist() == [1, 1, 1]
    assert empty.call_args.kwargs["pin_memory"]


@pytest.mark.parametrize(
    ("variables", "expected"),
    [({}, "expandable_segments:True"), ({"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}, "None")],
)
def test_segments_expand_unless_the_user_has_set_the_allocator(variables, expected, monkeypatch):
    monkeypatch.delenv("PYTORCH_CUDA_ALLOC_CONF")
    script = "import picoverl, os; print(os.environ.get('PYTORCH_CUDA_ALLOC_CONF'))"
    with mock.patch.dict(os.environ, variables):
        assert harness.execute([sys.executable, "-c", script]).stdout.strip() == expected


@pytest.fixture(scope="module")
def usual_run(toy):
    return toy.train()


def test_a_checkpoint_is_written_in_small_files(toy, usual_run, monkeypatch):
    monkeypatch.setattr(checkpoints, "SMALLEST_FILE_BYTES", 1)
    folder = toy.folder()
    toy.train("trainer.save_freq=1 trainer.total_training_steps=1", folder=folder)
    sizes = []
    for path in folder.glob("*/state/*"):
        sizes.append(sum(tensor.nbytes for tensor in load_file(path).values()))
    assert max(sizes) < sum(sizes) / 16
    harness.assert_same_tensors(toy.train(folder=folder).state(), usual_run.state())


# The engines


@torch.no_grad()
def test_the_built_in_engines_cache_grows_with_the_tokens(monkeypatch):
    monkeypatch.setattr(decoding, "FIRST_TOKENS", 2)
    model, ids = PolicyModel(tiny.model(), 1.0).model, torch.arange(5, 45)
    decoder = decoding.SharedPromptDecoder(model, [ids[:3]], 15_000)
    decoder.start()
    for written, token in enumerate(ids[3:]):
        logits = decoder.advance(token[None])
        capacity = max(keys.shape[2] for keys, _ in decoder.response_cache.values())
        assert capacity <= 2 + 1.5 * written
    torch.testing.assert_close(logits[0], tiny.model()(ids[None]).logits[0, -1], atol=5e-5, rtol=0)


def test_as_many_rows_are_decoded_together_as_the_free_memory_allows(toy, usual_run, monkeypatch):
    row_bytes = (32 + 12) * 2 * 2 * 2 * 32 * 4  # tokens, k and v, layers, heads, head size, float32
    make_decoder = mock.Mock(wraps=decoding.SharedPromptDecoder)
    monkeypatch.setattr(decoding, "free_bytes", lambda: 5.5 * row_bytes / decoding.CACHE_SHARE)
    monkeypatch.setattr(rollout, "SharedPromptDecoder", make_decoder)
    assert toy.train().responses(2) == usual_run.responses(2)
    assert [len(call.args[1]) for call in make_decoder.call_args_list] == [5, 5, 2] * 2


def test_free_memory_includes_what_torch_has_reserved_and_does_not_use(cuda):
    cuda(is_available=True, get_memory_info=(50, 80), memory_reserved=20, memory_allocated=15)
    assert decoding.free_bytes() == 55


def test_a_gpu_gathers_the_next_weight_ahead(toy, usual_run, monkeypatch):
    monkeypatch.setattr(DTensor, "is_cuda", True, raising=False)
    real = DTensor.redistribute
    with mock.patch.object(DTensor, "redistribute", autospec=True, side_effect=real) as gather:
        assert toy.train().responses(2) == usual_run.responses(2)
    assert any(call.kwargs.get("async_op") for call in gather.call_args_list)


@needs_vllm
def test_vllm_sleeps_while_training_wakes_in_two_stages_and_is_awake_at_the_exit(toy):
    with mock.patch.dict(os.environ):  # importing vLLM adds variables
        llm = mock.create_autospec(importlib.import_module("vllm").LLM, instance=True)
    llm.apply_model.return_value = [["lm_head"]]
    llm.llm_engine = mock.Mock()
    setup = toy.prepare()
    distributed.start(60)
    with mock.patch.object(rollout.VllmEngine, "start", return_value=llm):
        engine = rollout.VllmEngine(setup.config, setup.policy, None)
    engine.can_sleep = True
    engine.sleep()
    engine.load(iter([]))
    engine.sleep()
    vllm_setup.wake_for_shutdown(llm)
    calls = [(name, options.get("tags")) for name, _, options in llm.method_calls]
    assert [call for call in calls if call[0] in ("sleep", "wake_up", "collective_rpc")] == [
        ("sleep", None),
        ("wake_up", ["weights"]),
        ("collective_rpc", None),
        ("wake_up", ["kv_cache"]),
        ("sleep", None),
        ("wake_up", None),
    ]


@pytest.fixture
def start_vllm(toy, monkeypatch):
    """Return `vllm_setup.start` for a stub that notes the allocator's settings as it starts."""

    def make_llm(**_):
        return SimpleNamespace(settings=torch._C._accelerator_getAllocatorSettings())

    vllm = SimpleNamespace(LLM=make_llm)
    monkeypatch.setattr(vllm_setup, "imported_for", lambda _: contextlib.nullcontext(vllm))
    monkeypatch.setattr(vllm_setup, "wake_for_shutdown", lambda _: None)
    monkeypatch.setattr(vllm_setup, "_instances", [])
    return lambda **options: vllm_setup.start({"model": str(toy.model)} | options)


@needs_vllm
def test_segments_do_not_expand_while_vllm_captures_its_graphs(start_vllm):
    settings = torch._C._accelerator_getAllocatorSettings()
    assert "expandable_segments:True" in settings
    assert start_vllm().settings == settings.replace("segments:True", "segments:False")
    assert torch._C._accelerator_getAllocatorSettings() == settings


@needs_vllm
def test_nor_do_they_in_a_server_or_its_workers(monkeypatch):
    script = "import picoverl, os; print(os.environ['PYTORCH_CUDA_ALLOC_CONF'])"
    monkeypatch.setattr(sys, "argv", ["picoverl"])
    with mock.patch.dict(os.environ), mock.patch.object(commands.runpy, "run_module"):
        commands.serve(["model"])
        settings = harness.execute([sys.executable, "-c", script]).stdout
    assert "expandable_segments:False" in settings and "segments:True" not in settings


@needs_vllm
def test_a_gpu_reuses_its_vllm_and_refuses_a_second(start_vllm, cuda):
    calls = cuda(is_available=True, empty_cache=None)
    first = start_vllm(max_model_len=8, seed=0)
    assert start_vllm(max_model_len=8, seed=0) is first
    with pytest.raises(ConfigError, match="only one vLLM.*another max_model_len than"):
        start_vllm(max_model_len=9, seed=0)
    calls.is_available.return_value = False
    assert start_vllm(max_model_len=9, seed=0) is not first


@needs_vllm
def test_linear_attention_in_float32_is_refused_for_vllm_on_a_gpu(toy):
    job = "rollout.name=vllm trainer.n_gpus_per_node=1 trainer.device=cuda --check"
    hybrid = f"model.path={toy.family('qwen3_5')}"
    with pytest.raises(ConfigError, match="linear attention in float32"):
        toy.train(hybrid, job)
    toy.train(hybrid, "rollout.dtype=bfloat16", job)
    toy.train(job)


@pytest.mark.parametrize(
    ("version", "device", "refusal"),
    [
        ("0.31.2", "cuda", "vLLM 0.31.2 is not supported"),
        ("0.37.0rc1", "cuda", "vLLM 0.37.0rc1 is not supported"),
        ("0.33.0", "cuda", None),
        ("0.33.0", "cpu", None),
        ("0.37.0", "cpu", "vLLM 0.37.0 is not supported"),
        ("0.36.1+cu130", "cpu", "pip install triton"),
    ],
)
def test_a_release_of_vllm_that_cannot_run_is_refused(toy, monkeypatch, version, device, refusal):
    monkeypatch.setattr(vllm_setup, "version", lambda: version)
    monkeypatch.setitem(sys.modules, "triton", None)
    plan = "trainer.n_gpus_per_node=1" if device == "cuda" else ""
    with pytest.raises(ConfigError, match=refusal) if refusal else contextlib.nullcontext():
        toy.train(f"rollout.name=vllm {plan} trainer.device={device} --check")


def test_the_project_asks_for_the_releases_of_vllm_that_are_accepted():
    project = tomllib.loads((harness.ROOT / "pyproject.toml").read_text())["project"]
    oldest, newest = vllm_setup.OLDEST[1], vllm_setup.NEWEST[1]
    (requirement,) = project["optional-dependencies"]["vllm"]
    assert requirement == f"vllm>=0.{oldest},<0.{newest + 1}" and requirement in vllm_setup.INSTALL


def test_a_gpu_is_set_up_with_no_pinned_release(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["install.py"])
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(install.platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(install, "has_gpu", lambda: True)
    with mock.patch.object(install, "pip") as pip:
        install.main()
    command = " ".join(pip.call_args_list[0].args)
    assert "--upgrade" in command and "vllm,fla]" in command and "==" not in command


@needs_vllm
@pytest.mark.parametrize(("ranks", "split"), [(1, 1), (2, 2), (6, 2), (8, 8)])
def test_the_doctor_runs_vllm_with_graphs_and_split_over_the_ranks(toy, monkeypatch, ranks, split):
    monkeypatch.setattr(distributed, "launched", lambda: (1, ranks))
    with mock.patch.object(doctor, "_train") as train:
        doctor.check_vllm(toy.root)
    monkeypatch.undo()
    cfg = toy.command(*train.call_args.args[2:]).config.rollout
    assert (cfg.enforce_eager, cfg.tensor_model_parallel_size) == (False, split)


# Attention


@pytest.mark.parametrize(
    ("head_size", "capability", "has_kernel"),
    [
        (256, (9, 0), True),
        (256, (8, 6), True),
        (224, (8, 0), True),
        (224, (8, 9), False),
        (200, (12, 0), False),
        (264, (9, 0), False),
        (64, (7, 5), False),
    ],
)
def test_the_head_sizes_of_the_varlen_kernel(cuda, head_size, capability, has_kernel):
    cuda(get_device_capability=capability)
    q = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16, shape=(head_size,), device=None)
    assert attention.has_varlen_kernel(q, q, attention.AttentionOptions()) is has_kernel


def test_a_gpus_masked_attention_gives_the_same_values_and_keeps_no_masks(monkeypatch):
    checkpoint = mock.Mock(wraps=attention.checkpoint)
    monkeypatch.setattr(attention, "BLOCK", 4)
    monkeypatch.setattr(attention, "checkpoint", checkpoint)
    inputs = [torch.randn(1, heads, 15, 8, requires_grad=True) for heads in (4, 2, 2)]

    def output_and_gradients(tensor_class):
        q, k, v = (tensor.as_subclass(tensor_class) for tensor in inputs)
        layout = attention.PackedLayout([Segment(6), Segment(9, prefix=0)])
        output = layout.attend(None, q, k, v, attention.AttentionOptions())
        return [output, *torch.autograd.grad(output.square().sum(), inputs)]

    on_cpu = output_and_gradients(torch.Tensor)
    assert checkpoint.call_count == 0
    on_gpu = output_and_gradients(OnGpu)
    assert checkpoint.call_count == 5
    for expected, actual in zip(on_cpu, on_gpu, strict=True):
        torch.testing.assert_close(actual.as_subclass(torch.Tensor), expected)


# Starting and stopping


def test_a_device_that_is_not_there_is_refused(toy, cuda):
    with pytest.raises(ConfigError, match="trainer.device is cuda"):
        toy.prepare("trainer.device=cuda")
    toy.prepare("trainer.device=cpu")
    toy.prepare("trainer.device=cuda trainer.n_gpus_per_node=8 --check")
    cuda(device_count=1)
    with pytest.raises(ConfigError, match="Update the driver"):
        toy.prepare()


def test_a_gpu_rank_starts_nccl_and_gloo_and_takes_its_share_of_the_cores(cuda, monkeypatch):
    calls = cuda(
        is_available=True, device_count=2, set_device_index=None, get_device_capability=(8, 0)
    )
    monkeypatch.setattr(distributed, "launched", lambda: (1, 2))
    monkeypatch.setattr(distributed, "_state", distributed._State())
    monkeypatch.setattr(distributed, "_name_of_this_attempt", lambda *_: "")
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(dist, "rendezvous", lambda *_, **__: iter([(dist.HashStore(), 1, 2)]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setenv("LOCAL_RANK", "1")
    with (
        mock.patch.object(dist, "init_process_group", autospec=True) as start,
        mock.patch.object(torch, "set_num_threads") as set_threads,
    ):
        distributed.start(77)
    assert start.call_args.args == ("cpu:gloo,cuda:nccl",)
    assert set_threads.call_args.args == (8,)
    assert calls.set_device_index.call_args.args == (torch.device("cuda", 1),)
    assert distributed.dtype_of("auto") == torch.bfloat16


def test_every_group_has_the_runs_time_out(monkeypatch):
    distributed.start(60)
    monkeypatch.setattr(distributed._state, "timeout", timedelta(seconds=777))
    for group in (distributed.new_host_group(), distributed.new_group(1, 1)):
        assert group._get_backend(CPU).options._timeout == timedelta(seconds=777)


def test_the_launcher_gives_the_ranks_time_to_save(cuda):
    cuda(device_count=8)
    with mock.patch.dict(os.environ), mock.patch("torch.distributed.run.main") as launch:
        os.environ.pop("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", None)
        commands.train([])
        assert getattr(LaunchConfig(1, 1, 8), "shutdown_timeout", 3600) == 3600  # 2.11 has none
    assert torch.distributed.run.parse_args(*launch.call_args.args).nproc_per_node == "gpu"


def test_a_stop_that_must_wait_says_so(capfd):
    with interrupt.handling_signals():
        interrupt.hold()
        signal.raise_signal(signal.SIGTERM)
        assert "Stopping once this step" in capfd.readouterr().err
    with interrupt.handling_signals():  # entering it forgets that signal
        pass


@needs_vllm
@pytest.mark.slow
def test_a_tensor_parallel_engine_stops_soon_after_a_signal(toy):
    folder, jobs_file = toy.folder(), toy.root / "stop.json"
    job = """rollout.name=vllm rollout.tensor_model_parallel_size=2 rollout.ignore_eos=true
        data.max_response_length=200"""
    harness.write_json(jobs_file, [["signalled_in_vllm", *toy.arguments(job, folder=folder)]])
    result = harness.execute(harness.torchrun_command(2, harness.ROOT / "tests/jobs.py", jobs_file))
    assert "Stopped by SIGTERM after step 1" in result.stderr
    assert (folder / "global_step_1").exists()
    assert 0 < result.stdout.count("a step after the signal") <= rollout.VLLM_STEPS_PER_POLL


def test_one_ranks_config_error_does_not_wait_for_the_others(monkeypatch):
    exit_immediately = mock.Mock()
    monkeypatch.setattr(distributed, "size", lambda: 2)
    monkeypatch.setattr(distributed.processes, "end_descendants_at_exit", lambda: None)
    monkeypatch.setattr(distributed, "exit_immediately", exit_immediately)
    with pytest.raises(SystemExit), distributed.exiting_together():
        raise SystemExit(2)
    exit_immediately.assert_called_once_with(2)


def test_nccl_is_aborted_after_a_failure(monkeypatch):
    backend = mock.create_autospec(torch._C._distributed_c10d.Backend, instance=True)
    group = mock.create_autospec(dist.ProcessGroup, instance=True, _device_types=["cuda"])
    group._get_backend.return_value = backend
    monkeypatch.setattr(distributed, "_state", distributed._State())
    monkeypatch.setattr(dist.distributed_c10d, "_world", SimpleNamespace(pg_map={group: None}))
    distributed.abort([group])
    backend.abort.assert_not_called()
    distributed.abort([])
    backend.abort.assert_called_once_with()
