"""Runs the real trainer, in this process or under torchrun, and records its gradients."""

import contextlib
import copy
import functools
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from picoverl import distributed  # which must come before torchvision

ROOT = Path(__file__).parent.parent
SCORERS = ROOT / "tests" / "scorers.py"
_parsed = functools.cache(yaml.safe_load)  # it is slow, and replays ask for each sample


class Run:
    """What a run has left in its folder."""

    def __init__(self, folder):
        self.folder = Path(folder)

    @property
    def config(self):
        return copy.deepcopy(_parsed((self.folder / "config.yaml").read_text()))

    @property
    def metrics(self):
        return read_jsonl(self.folder / "metrics.jsonl")

    def series(self, name):
        return [line[name] for line in self.metrics if name in line]

    def untimed_metrics(self):
        timed = ("timing_s/", "perf/")
        return [{k: x for k, x in m.items() if not k.startswith(timed)} for m in self.metrics]

    def rollouts(self, step):
        return read_jsonl(self.folder / "rollouts" / f"{step}.jsonl")

    def responses(self, step):
        return [tuple(sample["response_ids"]) for sample in self.rollouts(step)]

    def gradients(self, role="actor"):
        """Before clipping, for each optimizer step."""
        return [load_file(path) for path in sorted(self.folder.glob(f"{role}-gradient-*"))]

    def state(self):
        """All weights and Adam state at the end, gathered."""
        return load_file(self.folder / "final-state")


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def code_in(page, words):
    """The block of code in a page of the manual that has these words."""
    blocks = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [each for each in blocks if words in each]
    return block


def write_json(path, value):
    path.write_text(json.dumps(value))


def gathered(tensors):
    return {
        name: (x.full_tensor() if hasattr(x, "full_tensor") else x).detach().cpu().clone()
        for name, x in tensors.items()
    }


def train(arguments):
    """`train_ppo.main`, leaving the gradients and the final state in the run folder too."""
    import config
    import train_ppo
    import workers

    command = config.from_command_line(arguments)
    folder = Path(command.config.trainer.default_local_dir)
    optimizer_step, run = workers.Learner.optimizer_step, train_ppo.Trainer.run

    def save(tensors, name):
        whole = gathered(tensors)
        if distributed.rank() == 0:
            save_file(whole, folder / name)

    def recording_step(self, steps_done):
        gradients = {
            name: torch.zeros_like(p) if p.grad is None else p.grad
            for name, p in self.model.named_parameters()
            if p.requires_grad
        }
        count = len(list(folder.glob(f"{self.role}-gradient-*")))
        save(gradients, f"{self.role}-gradient-{count:03}")
        return optimizer_step(self, steps_done)

    def recording_run(self):
        run(self)
        save(self.state(), "final-state")

    with (
        mock.patch.object(workers.Learner, "optimizer_step", recording_step),
        mock.patch.object(train_ppo.Trainer, "run", recording_run),
    ):
        train_ppo.main(command)
    return Run(folder)


def cases(names, quick):
    """For `parametrize`. Those that are not `quick` are left to `make test-slow`."""
    return [pytest.param(x, marks=[] if x in quick else [pytest.mark.slow]) for x in names]


def selected(request, jobs):
    """The jobs that some test of this module will ask for, by its parameter `name`."""
    own = (x for x in request.session.items if x.path == request.path and hasattr(x, "callspec"))
    names = [item.callspec.params.get("name") for item in own]
    return {name: job for name, job in jobs.items() if name in names}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun_command(ranks, script, *arguments, options=()):
    if torch.cuda.is_available() and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", *options]
    return [*launcher, str(script), *map(str, arguments)]


def environment(stages=ROOT):
    """For a new process that finds the stage files in `stages`, without what runs here have set."""
    inherited = {k: x for k, x in os.environ.items() if k not in ("RANK", "LOCAL_RANK")}
    paths = filter(None, [str(stages), str(ROOT), inherited.get("PYTHONPATH")])
    return inherited | {"PYTHONPATH": os.pathsep.join(paths)}


def execute(command, timeout=420, cwd=ROOT, stages=ROOT):
    process = subprocess.Popen(
        command,
        cwd=cwd,
        env=environment(stages),
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    )
    try:
        stdout, stderr = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.terminate()  # torchrun then ends its ranks
        pytest.fail(f"No end after {timeout} s:\n{process.communicate()[1][-3000:]}")
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def launch(ranks, jobs, folder, stages=ROOT, script="jobs.py"):
    """Several runs in one torchrun launch, since starting one takes longer than they do."""
    if torch.cuda.is_available() and len(jobs) > 1 and "rollout.name=vllm" in jobs[0]:
        # vLLM's sleep mode allows one engine in a process.
        return [launch(ranks, [job], folder, stages, script) for job in jobs][-1]
    write_json(folder / "jobs.json", jobs)
    command = torchrun_command(ranks, ROOT / "tests" / script, folder / "jobs.json")
    result = execute(command, cwd=stages, stages=stages)
    assert result.returncode == 0, result.stderr[:6000] + result.stderr[6000:][-6000:]
    return result


def survivors(processes, seconds=5):
    """Those that have not ended by then. They are killed."""

    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (left := list(filter(is_alive, processes))) and time.monotonic() < deadline:
        time.sleep(0.05)
    for process in left:
        process.kill()
    return left


def assert_same_tensors(first, second):
    assert first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    first, second = (
        torch.cat([each[k].flatten() for k in expected]) for each in (actual, expected)
    )
    return float((first - second).norm() / second.norm().clamp(min=1e-30))


def assert_stored_metrics(lines, path, first_step=0):
    """Check that these lines have every metric that a release logged, with its value."""
    stored = [line for line in read_jsonl(path) if line["step"] >= first_step]
    for line, expected in zip(lines, stored, strict=True):
        if expected.get("training/off_policy/trajectory_staleness/min"):
            # With no fresh token there is no gap to log. The release logged 0.
            for name in ("logprob_diff_max", "logprob_diff_mean", "kl", "k3_kl"):
                assert expected.pop(f"rollout_corr/{name}") == 0
        assert expected.keys() <= line.keys()
        exact = {k: x for k, x in expected.items() if not k.startswith(("timing_s/", "perf/"))}
        assert {key: line[key] for key in exact} == pytest.approx(exact, rel=1e-3, abs=1e-4)


def assert_as_stored(run, stored, first_step):
    """Check that a run began at this step, and ended as the release's run in `stored` did."""
    assert_stored_metrics(run.metrics, stored / "metrics.jsonl", first_step)
    weights, expected = (
        load_file(run.folder / "hf/model.safetensors"),
        load_file(stored / "final.safetensors"),
    )
    first = load_file(ROOT / "tests/reference/checkpoint_v1/model/model.safetensors")
    moves = [{key: each[key] - first[key] for key in expected} for each in (weights, expected)]
    assert relative_error(*moves) < 2e-3
