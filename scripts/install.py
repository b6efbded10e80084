"""Install the project, with every extra, into the environment that runs this script.

With a GPU it takes the newest releases that the project accepts. Without one, vLLM's CUDA libraries
are left out: they are gigabytes, and its torchvision breaks beside a CPU build of torch.
"""

import argparse
import importlib.metadata
import platform
import re
import shutil
import subprocess
import sys

if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit("picoverl needs Python 3.11 or later as python3. Delete .venv, and try again.")

import tomllib

# On a CPU this pair is small and quick. Later releases of vLLM need Triton's slow interpreter.
CPU_TORCH = "torch==2.13.0"
CPU_VLLM = "vllm==0.32.0"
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


def install_vllm_alone(vllm: str) -> list[str]:
    """Install vLLM, and return those of its requirements that a CPU needs."""
    pip("--no-deps", vllm)
    needed = requirements_of("vllm")
    (xgrammar,) = [line for line in needed if line.startswith("xgrammar")]  # it wants Triton
    pip("--no-deps", xgrammar)
    needed.remove(xgrammar)
    return needed + requirements_of("xgrammar")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--newest",
        action="store_true",
        help="take the newest releases without a GPU too, in a new environment of about 8 GB",
    )
    wants_newest = parser.parse_args().newest

    project = ["--editable", f".[{EXTRAS}]"]
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):  # vLLM has no wheel for it
        pip(CPU_TORCH, *project)
    elif has_gpu():
        pip("--upgrade", "--editable", f".[{EXTRAS},vllm,fla]", "vllm", "transformers")
    elif wants_newest:  # this torch is a CUDA build, and brings the Triton that vLLM needs
        with open("pyproject.toml", "rb") as file:
            (vllm,) = tomllib.load(file)["project"]["optional-dependencies"]["vllm"]
        pip("torchvision", *project, *install_vllm_alone(vllm))
    else:
        pip(CPU_TORCH, *project, *install_vllm_alone(CPU_VLLM))
    pip("--no-deps", TEMPLATES)


if __name__ == "__main__":
    main()
