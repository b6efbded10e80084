"""Install the project, with every extra, into the environment that runs this script.

vLLM's wheel is for Linux on x86-64. With a GPU it is installed in full. Without one, its CUDA
libraries are left out: they are gigabytes, and its torchvision breaks beside a CPU build of torch.
"""

import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("picoverl needs Python 3.11 or later as python3. Delete .venv, and try again.")

import tomllib

TORCH = "torch==2.13.0"  # the release that vLLM is built for
TEMPLATES = "trl==1.20.0"  # the tests read the published chat templates in it, and import nothing
EXTRAS = "dev,lora,math,video,report,tensorboard,wandb"
FOR_GPUS = re.compile(
    "torch|triton|nvidia|cuda|flashinfer|tilelang|quack|humming|tokenspeed|fastsafetensors"
    "|instanttensor|pynvvideo",
    re.IGNORECASE,
)


def pip(*arguments: str) -> None:
    command = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts", *arguments]
    subprocess.run(command, check=True)


def has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    return b"GPU" in subprocess.run(["nvidia-smi", "-L"], capture_output=True).stdout


def requirements_of(package: str) -> list[str]:
    listed = importlib.metadata.requires(package) or []
    return [line for line in listed if "extra ==" not in line and not FOR_GPUS.match(line)]


def main() -> None:
    project = ["--editable", f".[{EXTRAS}]"]
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        pip(TORCH, *project)
    elif has_gpu():
        pip(TORCH, "--editable", f".[{EXTRAS},vllm]")
    else:
        with open("pyproject.toml", "rb") as file:
            (vllm,) = tomllib.load(file)["project"]["optional-dependencies"]["vllm"]
        pip("--no-deps", vllm)
        needed = requirements_of("vllm")
        (xgrammar,) = [line for line in needed if line.startswith("xgrammar")]  # it wants Triton
        pip("--no-deps", xgrammar)
        needed.remove(xgrammar)
        pip(TORCH, *project, *needed, *requirements_of("xgrammar"))
    pip("--no-deps", TEMPLATES)


if __name__ == "__main__":
    main()
