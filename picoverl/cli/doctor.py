"""`picoverl doctor`: tries what a run needs of this machine, offline and on a tiny model."""

import copy
import importlib
import importlib.metadata
import io
import json
import os
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import tokenizers
import torch
import torch.distributed as dist
import transformers
from packaging.requirements import Requirement
from safetensors.torch import load_file
from torch import Tensor

from picoverl import distributed, files
from picoverl.cli.commands import STAGES
from picoverl.engines import vllm_setup
from picoverl.errors import ConfigError, first_line, notice, say
from picoverl.forward.model import PolicyModel
from picoverl.forward.packing import Pack

TIMEOUT_SECONDS = 180
WORDS = 64
PACKAGES = ("picoverl", "torch", "transformers", "vllm", "datasets", "peft")
VARIABLES = ("CUDA_VISIBLE_DEVICES", "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "OMP_NUM_THREADS")


class Skipped(Exception):
    pass


def _require(condition: Any, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def versions(_folder: Path) -> str:
    listed = importlib.metadata.requires("picoverl") if _version("picoverl") else None
    for wanted in map(Requirement, listed or []):
        if wanted.name in PACKAGES and (found := _version(wanted.name)):
            is_fine = wanted.specifier.contains(found, prereleases=True)
            _require(is_fine, f"{wanted.name} is {found}, and not {wanted.specifier}")
    for problem in distributed.device_problems(None, torch.cuda.is_available()):
        raise RuntimeError(problem)
    return f"torch {torch.__version__} on {_device_name()}"


def collectives(_folder: Path) -> str:
    rank, size = distributed.rank(), distributed.size()
    for device in dict.fromkeys([torch.device("cpu"), distributed.device()]):
        own = torch.full([size], float(rank), device=device)
        exchanged, summed = torch.empty_like(own), own + 1
        dist.all_to_all_single(exchanged, own)
        dist.all_reduce(summed)
        _require(exchanged.tolist() == list(range(size)), f"all-to-all is wrong on {device}")
        _require((summed == size * (size + 1) / 2).all(), f"all-reduce is wrong on {device}")
    return f"{size} rank{'s' * (size > 1)}, over {dist.get_backend()}"


def packed_pass(_folder: Path) -> str:
    """Its gradient may be about as far from float32's as that of the model's own pass is."""
    device = distributed.device()
    ids = torch.randint(WORDS, (90,), generator=distributed.generator("doctor"))
    prompt, *responses = ids.split([40, 1, 33, 16])

    def gradient(model: Any, log_probs: Tensor) -> Tensor:
        parts = torch.autograd.grad(log_probs.sum(), list(model.parameters()))
        return torch.cat([part.flatten().float() for part in parts])

    def plainly(model: Any) -> Tensor:
        rows = [torch.cat([prompt, response]).to(device) for response in responses]
        logits = torch.cat([model(row[None]).logits[0, len(prompt) - 1 : -1] for row in rows])
        targets = torch.cat(responses).to(device)[:, None]
        return gradient(model, logits.float().log_softmax(-1).gather(1, targets))

    model = _tiny_model()
    packed = PolicyModel(copy.deepcopy(model), 1.0).to(device, torch.bfloat16)
    _require(packed.is_packed, "it differs from the model's own pass, even in float32")
    outputs = packed(Pack([0] * 3, [prompt] * 3, responses, device), ["log_probs"])
    exact = plainly(model.to(device))
    ours, own = (
        float((each - exact).norm() / exact.norm())
        for each in (gradient(packed, outputs["log_probs"]), plainly(model.to(torch.bfloat16)))
    )
    words = f"its gradient is {ours:.1%} off float32's, and the plain pass's {own:.1%}"
    _require(ours < 3 * own, words)
    return words


def save_and_resume(folder: Path) -> str:
    _train(folder, "whole", "trainer.save_freq=1")
    first = json.dumps(str(folder / "whole/global_step_1"), ensure_ascii=False)
    _train(
        folder, "resumed", "trainer.resume_mode=resume_path", f"trainer.resume_from_path={first}"
    )
    start, whole, resumed = (
        torch.cat([x.flatten() for x in load_file(folder / name / "model.safetensors").values()])
        for name in ("model", "whole/hf", "resumed/hf")
    )
    # Not bit for bit, as some of a GPU's kernels add in any order.
    error = float((resumed - whole).norm() / (whole - start).norm())
    _require(error < 0.02, f"a resumed run ends {error:.0%} of the way off an unbroken one")
    return "a resumed run ends where an unbroken one does"


def vllm(folder: Path) -> str:
    """Each step's samples come after a sleep, a waking and a large update."""
    if vllm_setup.version() is None:
        raise Skipped("it is not installed, so runs use the built-in engine")
    settings = """rollout.name=vllm rollout.enforce_eager=true rollout.gpu_memory_utilization=0.1
        rollout.max_logprob_gap=0.05 model.dtype=auto"""
    _train(folder, "vllm", *settings.split())
    what = "sleep, waking and weight sync" if torch.cuda.is_available() else "weight sync"
    return f"{what}; its log-probabilities follow the trainer's"


# Each with what to do if it fails.
CHECKS: dict[str, tuple[Callable[[Path], str], str]] = {
    "versions": (versions, "Install what picoverl asks for, in an environment of its own."),
    "collectives": (
        collectives,
        "Set GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME to the interface between the machines, "
        "and look for the cause with NCCL_DEBUG=INFO.",
    ),
    "packed pass": (packed_pass, "Train with model.dtype=float32, and report this."),
    "save and resume": (
        save_and_resume,
        "Check that --folder has room, and that all ranks see it.",
    ),
    "vLLM": (vllm, "Free the GPUs of other programs, or train with rollout.name=hf."),
}


def _tiny_model() -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=WORDS,
        hidden_size=128,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.1,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def _write_job(parent: Path) -> Path:
    with files.writing(parent):
        folder = Path(tempfile.mkdtemp(prefix="picoverl-doctor-", dir=parent)).absolute()
    _tiny_model().save_pretrained(folder / "model")
    words = tokenizers.models.WordLevel({str(index): index for index in range(WORDS)}, "0")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="2")
    tokenizer.save_pretrained(folder / "model")
    (folder / "prompts.csv").write_text("prompt\n3 4 5\n6 7\n8 9 10 11\n12\n")
    scorer = "def compute_score(solution_str, **_):\n    return sum(solution_str.encode()) % 7\n"
    (folder / "scorer.py").write_text(scorer)
    return folder


def _train(folder: Path, name: str, *changes: str) -> None:
    """Two steps of the installed trainer."""
    config, train_ppo = map(importlib.import_module, ("config", "train_ppo"))
    paths = {
        "model.path": "model",
        "data.train_files": "prompts.csv",
        "reward.custom_reward_function.path": "scorer.py",
        "trainer.default_local_dir": name,
    }
    settings = """algorithm.adv_estimator=grpo rollout.name=hf rollout.n=4 model.dtype=float32
        data.train_batch_size=4 actor.ppo_mini_batch_size=4 data.max_prompt_length=8
        data.max_response_length=8 actor.optim.lr=0.02 actor.optim.eps=1e-4 reward.num_workers=0
        trainer.total_training_steps=2 trainer.logger=[]"""
    words = [
        f"{key}={json.dumps(str(folder / path), ensure_ascii=False)}" for key, path in paths.items()
    ]
    with redirect_stderr(io.StringIO()):
        train_ppo.main(config.from_command_line([*settings.split(), *words, *changes]))


def _device_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"


def _facts() -> Iterator[str]:
    yield ", ".join(f"{name} {_version(name) or 'absent'}" for name in PACKAGES)
    yield f"Python {platform.python_version()}, {platform.platform()}, CUDA {torch.version.cuda}"
    driver = Path("/proc/driver/nvidia/version")
    yield driver.read_text().splitlines()[0] if driver.is_file() else "no NVIDIA driver"
    yield "{} x {} ranks on {}".format(*distributed.launched(), _device_name())
    yield from (f"{name}={os.environ[name]}" for name in VARIABLES if name in os.environ)


def _report(lines: list[str]) -> str:
    return "\n".join(["\nFor a bug report:\n```", *_facts(), *lines, "```"])


@contextmanager
def _job_in(parent: Path) -> Iterator[Path]:
    folder = distributed.on_first_rank(lambda: _write_job(parent))
    try:
        yield folder
    finally:
        if distributed.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


def _outcome(check: Callable[[Path], str], folder: Path) -> tuple[str, str]:
    """The worst among the ranks."""
    try:
        own = ("ok", check(folder))
    except Skipped as reason:
        own = ("skipped", str(reason))
    except Exception as error:
        own = ("FAILED", f"rank {distributed.rank()}: {first_line(error)}")
    if distributed.is_aborted():
        return own
    return min(distributed.gather_lists([own]))


def doctor(folder: Path = Path()) -> None:
    """Check that this machine can train. For several ranks: torchrun ... -m picoverl doctor.

    Args:
        folder: Where to try a checkpoint. On several machines, all must see it.
    """
    transformers.logging.disable_progress_bar()
    sys.path.insert(0, str(STAGES))
    lines, has_failed = [], False
    with distributed.exiting_together():
        try:
            distributed.start(TIMEOUT_SECONDS)
        except (ConfigError, RuntimeError, OSError) as error:
            say(
                f"FAILED  collectives: {first_line(error)}\n{'':8}{CHECKS['collectives'][1]}",
                sys.stdout,
            )
            say(_report([]), sys.stdout)
            raise SystemExit(1) from None
        with _job_in(folder.expanduser()) as job:
            for name, (check, advice) in CHECKS.items():
                status, words = _outcome(check, job)
                lines.append(f"{status:8}{name}: {words}")
                has_failed |= status == "FAILED"
                speak = say if distributed.is_aborted() else notice
                speak(lines[-1] + f"\n{'':8}{advice}" * (status == "FAILED"), sys.stdout)
                if distributed.is_aborted():
                    break
        notice(_report(lines), sys.stdout)
        if distributed.is_aborted():
            raise SystemExit(1)
    if has_failed:
        raise SystemExit(1)
