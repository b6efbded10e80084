"""The ways to start a run on one machine, and what each listens on."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import harness
import listening
import psutil
import pytest
import torch
import yaml
from async_runs import SEPARATE
from engines import VLLM
from harness import ROOT

import picoverl
from picoverl import distributed, interrupt
from picoverl.cli.torchrun import torchrun

TORCHRUN = [sys.executable, "-m", "picoverl.cli.torchrun"]
# `picoverl train`, as on a machine with two GPUs.
ON_TWO_GPUS = """
import torch.distributed.run
from picoverl.cli.commands import main
torch.cuda.device_count = lambda: 2
torch.distributed.run.determine_local_world_size = lambda _: 2
main()
"""
IN_A_THREAD = """
import sys, threading, yaml, picoverl
pairs = (word.split("=", 1) for word in sys.argv[1:])
settings = {key: yaml.safe_load(value) for key, value in pairs}
thread = threading.Thread(target=picoverl.train, args=[settings])
thread.start()
thread.join()
"""


def make_train(ranks, arguments):
    words = " ".join(arguments)
    return ["make", "train", f"PYTHON={sys.executable}", f"RANKS={ranks}", f"ARGS={words}"]


def watched(*commands):
    """Run the commands at the same time, and return all that each has listened on."""
    processes = [psutil.Popen(each, cwd=ROOT, env=listening.environment()) for each in commands]
    found = [set() for _ in processes]
    while any(process.poll() is None for process in processes):
        for addresses, process in zip(found, processes, strict=True):
            addresses |= listening.addresses(process)
        time.sleep(0.05)
    assert [process.returncode for process in processes] == [0] * len(processes)
    return found


def test_the_launchers_store_is_on_loopback_and_outlives_a_restart(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(f"""
import os, psutil
sockets = psutil.Process().parent().net_connections("tcp")
with open({str(tmp_path / "seen")!r}, "a") as file:
    print(*[x.laddr.ip for x in sockets if x.laddr.port == int(os.environ["MASTER_PORT"])
            and x.status == "LISTEN"], file=file)
raise SystemExit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
""")
    with mock.patch.dict(os.environ), mock.patch("signal.signal"):
        torchrun(["--max-restarts=1", str(script)])
    assert (tmp_path / "seen").read_text() == "127.0.0.1\n" * 2


def test_an_interface_that_the_user_has_named_is_kept():
    with mock.patch.dict(os.environ, {"GLOO_SOCKET_IFNAME": "eth7"}, clear=True):
        distributed.listen_on_loopback()
        assert os.environ["GLOO_SOCKET_IFNAME"] == "eth7"
        assert os.environ["NCCL_SOCKET_IFNAME"] in ("lo", "lo0")


COMMANDS = {
    "make, two ranks, vLLM": lambda words: make_train(2, words(VLLM)),
    "make, separate_async": lambda words: make_train(2, words(SEPARATE)),
    "picoverl train": lambda words: [sys.executable, "-m", "picoverl", "train", *words()],
    "picoverl train, two GPUs": lambda words: [
        sys.executable,
        "-c",
        ON_TWO_GPUS,
        "train",
        *words(),
    ],
    "python": lambda words: [sys.executable, "train_ppo.py", *words()],
    "a thread, vLLM": lambda words: [sys.executable, "-c", IN_A_THREAD, *words(VLLM)],
}


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")
@pytest.mark.parametrize("name", COMMANDS)
def test_a_run_listens_on_loopback_only(toy, name):
    folder = toy.folder()
    (found,) = watched(COMMANDS[name](lambda *more: toy.arguments(*more, folder=folder)))
    listening.assert_loopback(found)
    assert (folder / "hf").is_dir()


@pytest.mark.slow
def test_two_runs_of_make_train_share_a_machine(toy):
    for found in watched(make_train(1, toy.arguments()), make_train(1, toy.arguments())):
        listening.assert_loopback(found)


@pytest.mark.slow
def test_the_launcher_passes_a_signal_on_and_the_ranks_save(toy):
    folder = toy.folder()
    arguments = toy.arguments("trainer.total_training_steps=100000", folder=folder)
    command = [*TORCHRUN, "--nproc_per_node=2", "train_ppo.py", *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=harness.environment()) as launcher:
        while not (folder / "rollouts/2.jsonl").exists():
            assert launcher.poll() is None
            time.sleep(0.1)
        launcher.terminate()
    assert list(folder.glob("global_step_*"))


def settings_of(arguments):
    pairs = (word.split("=", 1) for word in arguments)
    return {key: yaml.safe_load(value) for key, value in pairs}


def test_runs_in_threads_train_and_leave_the_signals_alone(toy):
    handler = signal.getsignal(signal.SIGTERM)
    settings = [settings_of(toy.arguments(f"reward.num_workers={count}")) for count in (0, 1)]
    with ThreadPoolExecutor(2) as threads:
        runs = [harness.Run(folder) for folder in threads.map(picoverl.train, settings)]
    expected = toy.train()
    assert [run.responses(2) for run in runs] == [expected.responses(2)] * 2
    assert signal.getsignal(signal.SIGTERM) is handler


def test_a_watcher_stops_a_run_in_a_thread_and_not_its_program():
    def run():
        with interrupt.handling_signals():
            interrupt.stop_this_rank()
            interrupt.check()

    with ThreadPoolExecutor(1) as threads, pytest.raises(interrupt.Stop):
        threads.submit(run).result()
