"""`picoverl doctor`: try what a run needs of this machine, offline and on a tiny model."""

import copy
import importlib.metadata
import io
import json
import math
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any
from unittest import mock

import tokenizers
import torch
import torch.distributed as dist
import transformers
from packaging.requirements import Requirement
from safetensors.torch import load_file
from torch import Tensor

from picoverl import __version__, distributed, files
from picoverl.cli.fork import MARKER, STAGES
from picoverl.cli.in_python import stage_files
from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError, first_line, notice, say
from picoverl.forward import fusing, kernels
from picoverl.forward.model import PolicyModel
from picoverl.forward.packing import Pack

TIMEOUT_SECONDS = 180
VOCABULARY_SIZE = 64
HEADS = 8  # of the tiny model, which vLLM can so split over up to 8 ranks
PACKAGES = ("torch", "transformers", "vllm", "datasets", "peft")
VARIABLES = ("CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "OMP_NUM_THREADS")
INDENT = " " * 8
TINY_RUN = (
    "algorithm.adv_estimator=grpo",
    "model.dtype=float32",
    "rollout.name=hf",
    "rollout.n=4",
    "data.train_batch_size=4",
    "data.max_prompt_length=8",
    "data.max_response_length=8",
    "actor.ppo_mini_batch_size=4",
    "actor.optim.lr=0.02",
    "actor.optim.eps=1e-4",
    "reward.num_workers=0",
    "trainer.total_training_steps=2",
    "trainer.logger=[]",
)


class Skipped(Exception):
    """A check does not apply to this machine."""


def doctor(folder: Path = Path()) -> None:
    """Check that this machine can train. For several ranks: torchrun ... -m picoverl doctor.

    `picoverl doctor MODEL [SETTINGS]` explains the gap between the engine's and the trainer's
    log-probabilities on that model, under those settings of train_ppo.py.

    Args:
        folder: Where to try a checkpoint. On several machines, all must see it.
    """
    transformers.logging.disable_progress_bar()
    lines = []
    has_failed = False
    with distributed.exiting_together():
        try:
            distributed.start(TIMEOUT_SECONDS)
        except (ConfigError, RuntimeError, OSError) as error:
            _, advice = CHECKS["collectives"]
            say(f"FAILED  collectives: {first_line(error)}\n{INDENT}{advice}", sys.stdout)
            say(_bug_report([]), sys.stdout)
            raise SystemExit(1) from None

        with _tiny_job(folder.expanduser()) as job:
            for name, (check, advice) in CHECKS.items():
                status, details = _run_check(check, job)
                message = f"{status:8}{name}: {details}"
                lines.append(message)
                if status == "FAILED":
                    has_failed = True
                    message += f"\n{INDENT}{advice}"
                if distributed.is_aborted():  # the ranks are cut off, so each speaks for itself
                    say(message, sys.stdout)
                    break
                notice(message, sys.stdout)
        notice(_bug_report(lines), sys.stdout)
        if distributed.is_aborted():
            raise SystemExit(1)
    if has_failed:
        raise SystemExit(1)


def _run_check(check: Callable[[Path], str], folder: Path) -> tuple[str, str]:
    """Return a status and its details. A failure on any rank is the result on all."""
    try:
        outcome = ("ok", check(folder))
    except Skipped as reason:
        outcome = ("skipped", str(reason))
    except Exception as error:
        outcome = ("FAILED", f"rank {distributed.rank()}: {first_line(error)}")
    if distributed.is_aborted():
        return outcome
    return min(distributed.gather_lists([outcome]))  # "FAILED" sorts first


# The checks. Each returns what it found, or raises.


def check_versions(_folder: Path) -> str:
    for requirement in map(Requirement, _requirements()):
        if requirement.name not in PACKAGES:
            continue
        installed = _version(requirement.name)
        if installed and not requirement.specifier.contains(installed, prereleases=True):
            raise RuntimeError(
                f"{requirement.name} is {installed}, and not {requirement.specifier}"
            )
    for problem in distributed.device_problems(None, distributed.has_gpu()):
        raise RuntimeError(problem)
    return f"torch {torch.__version__} on {distributed.device_name()}"


def check_collectives(_folder: Path) -> str:
    rank, size = distributed.rank(), distributed.size()
    devices = [torch.device("cpu")]
    if distributed.has_gpu():
        devices.append(distributed.device())
    for device in devices:
        local = torch.full([size], float(rank), device=device)
        exchanged = torch.empty_like(local)
        dist.all_to_all_single(exchanged, local)
        summed = local + 1
        dist.all_reduce(summed)
        if exchanged.tolist() != list(range(size)):
            raise RuntimeError(f"all-to-all is wrong on {device}")
        if (summed != size * (size + 1) / 2).any():
            raise RuntimeError(f"all-reduce is wrong on {device}")
    ranks = "1 rank" if size == 1 else f"{size} ranks"
    return f"{ranks}, over {dist.get_backend()}"


def check_packed_pass(_folder: Path) -> str:
    """Check that in bfloat16, packing adds little to the error of the gradient."""
    device = distributed.device()
    ids = torch.randint(VOCABULARY_SIZE, (90,), generator=distributed.generator("doctor"))
    prompt, *responses = ids.split([40, 1, 33, 16])

    def gradient(model: Any, log_probs: Tensor) -> Tensor:
        parts = torch.autograd.grad(log_probs.sum(), list(model.parameters()))
        return torch.cat([part.flatten().float() for part in parts])

    def unpacked_gradient(model: Any) -> Tensor:
        logits = []
        for response in responses:
            row = torch.cat([prompt, response]).to(device)
            logits.append(model(row[None]).logits[0, len(prompt) - 1 : -1])
        targets = torch.cat(responses).to(device)[:, None]
        return gradient(model, torch.cat(logits).float().log_softmax(-1).gather(1, targets))

    model = _tiny_model()
    policy = PolicyModel(copy.deepcopy(model), 1.0).to(device, torch.bfloat16)
    if not policy.is_packed:
        raise RuntimeError("it differs from the unpacked pass, even in float32")
    outputs = policy(Pack([prompt] * 3, responses, device), ["log_probs"])
    packed = gradient(policy, outputs["log_probs"])
    exact = unpacked_gradient(model.to(device))
    unpacked = unpacked_gradient(model.to(torch.bfloat16))

    packed_error = float((packed - exact).norm() / exact.norm())
    unpacked_error = float((unpacked - exact).norm() / exact.norm())
    details = (
        f"its gradient is {packed_error:.1%} off float32's, and the unpacked pass's is "
        f"{unpacked_error:.1%} off"
    )
    if not packed_error < 3 * unpacked_error:  # NaN fails too
        raise RuntimeError(details)
    return details


def check_fused_kernels(folder: Path) -> str:
    """Train as a real job does, which compares each fused kernel with the eager code."""
    if not fusing.is_on(None, distributed.device().type):
        raise Skipped("on a CPU, runs do not use them")
    _train(folder, "fused", "model.dtype=auto")
    for name, reason in kernels.given_up.items():
        raise RuntimeError(f"{name} runs unfused: {reason}")
    return "they compile, and agree with the eager code"


def check_save_and_resume(folder: Path) -> str:
    _train(folder, "unbroken", "trainer.save_freq=1")
    checkpoint = _override("trainer.resume_from_path", folder / "unbroken/global_step_1")
    _train(folder, "resumed", "trainer.resume_mode=resume_path", checkpoint)
    initial = _flat_weights(folder / "model")
    unbroken = _flat_weights(folder / "unbroken/hf")
    resumed = _flat_weights(folder / "resumed/hf")
    # They need not be equal bit for bit, because some GPU kernels add in any order.
    error = float((resumed - unbroken).norm() / (unbroken - initial).norm())
    if not error < 0.02:  # NaN fails too
        raise RuntimeError(f"a resumed run's update is {error:.0%} off an unbroken run's")
    return "a resumed run ends where an unbroken one does"


def check_vllm(folder: Path) -> str:
    """Train with large updates, so that an engine with stale weights exceeds the log-prob gap.

    vLLM runs as in a real job: with CUDA graphs, and split over the ranks of a machine.
    """
    if vllm_setup.version() is None:
        raise Skipped("it is not installed, so runs use the built-in engine")
    if not vllm_setup.has_real_kernels(distributed.has_gpu()):
        from picoverl.extensions.vllm_cpu import startup

        try:
            startup.check_installed()
        except ConfigError as reason:  # a default run on a CPU does not use vLLM
            raise Skipped(str(reason)) from None
    _, ranks_per_machine = distributed.launched()
    tp_size = math.gcd(ranks_per_machine, HEADS)
    _train(
        folder,
        "vllm",
        "model.dtype=auto",
        "rollout.name=vllm",
        f"rollout.tensor_model_parallel_size={tp_size}",
        "rollout.gpu_memory_utilization=0.1",
        "rollout.max_logprob_gap=0.05",
    )
    tried = "CUDA graphs, sleep, waking and weight sync" if distributed.has_gpu() else "weight sync"
    if tp_size > 1:
        tried += f", split over {tp_size} ranks"
    return f"{tried}; its log-probabilities follow the trainer's"


# Each check, with the advice to print if it fails.
CHECKS: dict[str, tuple[Callable[[Path], str], str]] = {
    "versions": (check_versions, "Install what picoverl asks for, in an environment of its own."),
    "collectives": (
        check_collectives,
        "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface between the machines, "
        "and look for the cause with NCCL_DEBUG=INFO.",
    ),
    "packed pass": (check_packed_pass, "Train with model.dtype=float32, and report this."),
    "fused kernels": (
        check_fused_kernels,
        "Runs still work, but are slower. Triton needs a C compiler and Python's headers.",
    ),
    "save and resume": (
        check_save_and_resume,
        "Check that --folder has room, and that all ranks see it.",
    ),
    "vLLM": (check_vllm, "Free the GPUs of other programs, or train with rollout.name=hf."),
}


# The tiny job


@contextmanager
def _tiny_job(parent: Path) -> Iterator[Path]:
    """Yield a temporary folder with a model, prompts and a scorer."""
    folder = distributed.on_first_rank(lambda: _write_job(parent))
    try:
        # A later run could take over compiled kernels that were tuned for this model's sizes.
        with mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=str(folder / "compiled")):
            yield folder
    finally:
        if distributed.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


def _write_job(parent: Path) -> Path:
    with files.writing(parent):
        folder = Path(tempfile.mkdtemp(prefix="picoverl-doctor-", dir=parent)).absolute()
    _tiny_model().save_pretrained(folder / "model")
    vocabulary = {str(index): index for index in range(VOCABULARY_SIZE)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="2")
    tokenizer.save_pretrained(folder / "model")
    (folder / "prompts.csv").write_text("prompt\n3 4 5\n6 7\n8 9 10 11\n12\n")
    scorer = "def compute_score(solution_str, **_):\n    return sum(solution_str.encode()) % 7\n"
    (folder / "scorer.py").write_text(scorer)
    return folder


def _tiny_model() -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=VOCABULARY_SIZE,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def _train(folder: Path, run_name: str, *overrides: str) -> None:
    """Train the tiny job for two steps."""
    paths = [
        _override("model.path", folder / "model"),
        _override("data.train_files", folder / "prompts.csv"),
        _override("reward.custom_reward_function.path", folder / "scorer.py"),
        _override("trainer.default_local_dir", folder / run_name),
    ]
    with stage_files() as train_ppo, redirect_stderr(io.StringIO()):
        train_ppo.main(train_ppo.settings.from_command_line([*TINY_RUN, *paths, *overrides]))


def _override(key: str, path: Path) -> str:
    """Quote the path, which may hold characters that mean something in an override."""
    return f"{key}={json.dumps(str(path), ensure_ascii=False)}"


def _flat_weights(model: Path) -> Tensor:
    tensors = load_file(model / "model.safetensors")
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


# Facts about the machine


def _requirements() -> list[str]:
    """Return the requirements of the running code, which may be a fork of another release."""
    if (STAGES / MARKER).is_file():
        requirements = []
        for line in (STAGES / MARKER).read_text(encoding="utf-8").splitlines():
            # An optional package's line is commented out, but its version counts if it is there.
            requirement = line.removeprefix("# ").partition("#")[0].strip()
            if requirement.startswith(PACKAGES):
                requirements.append(requirement)
        return requirements
    if _version("picoverl"):
        return importlib.metadata.requires("picoverl") or []
    return []


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _bug_report(results: list[str]) -> str:
    versions = [f"picoverl {__version__}"]
    if (STAGES / MARKER).is_file():
        versions[0] += " (a fork)"
    for name in PACKAGES:
        versions.append(f"{name} {_version(name) or 'absent'}")

    driver = "no NVIDIA driver"
    driver_file = Path("/proc/driver/nvidia/version")
    if driver_file.is_file():
        driver = driver_file.read_text().splitlines()[0]
    nodes, per_node = distributed.launched()
    facts = [
        ", ".join(versions),
        f"Python {platform.python_version()}, {platform.platform()}, CUDA {torch.version.cuda}",
        driver,
        f"{nodes} x {per_node} ranks on {distributed.device_name()}",
    ]
    for name in VARIABLES:
        if name in os.environ:
            facts.append(f"{name}={os.environ[name]}")
    return "\n".join(["\nFor a bug report:", "```", *facts, *results, "```"])
