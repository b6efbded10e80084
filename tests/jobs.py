"""The script that `harness.launch` starts. A job is a run's arguments, after an optional fault."""

import contextlib
import importlib
import itertools
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import faults
import harness
import pytest
import torch
import torch.distributed.tensor.debug
from torch.distributed.checkpoint import HuggingFaceStorageWriter

import rewards
import rollout
import workers
from picoverl import distributed
from picoverl.errors import ConfigError
from picoverl.models import shards


def infinite_gradient_on_rank_one():
    optimizer_step = workers.Learner.optimizer_step

    def poisoned(self, steps_done):
        if distributed.rank() == 1 and steps_done == 1:
            shards.local(self.parameters[0].grad).view(-1)[0] = torch.inf
        return optimizer_step(self, steps_done)

    return mock.patch.object(workers.Learner, "optimizer_step", poisoned)


@contextlib.contextmanager
def loading_no_extension():
    """Check that the job ran the copy under test, which has no extensions."""
    yield
    assert Path(distributed.__file__).parents[1] == Path(workers.__file__).parent
    with pytest.raises(ModuleNotFoundError):  # nor may an editable install supply them
        importlib.import_module("picoverl.extensions.lora")


def in_small_pieces():
    return mock.patch.object(distributed, "TOKENS_PER_CHUNK", 12)


def dying_once_on_rank_one():
    update = workers.Actor.update

    def dying(self, batch, step):
        if distributed.rank() == 1 and not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        return update(self, batch, step)

    return mock.patch.object(workers.Actor, "update", dying)


def troubled(how, rank):
    """Under separate_async, early in the run: where a training rank scores, or another samples."""
    owner, name = (rewards.Scorer, "score") if rank == "0" else (rollout.Engine, "awake")
    original, calls = getattr(owner, name), itertools.count(1)

    def failing(*arguments, **options):
        if next(calls) == 3 + int(rank):
            if how == "error":
                raise ZeroDivisionError("Injected")
            signal.raise_signal(signal.SIGTERM)
        return original(*arguments, **options)

    return mock.patch.object(owner, name, failing)


def signalled_in_vllm():
    """Rank 1 alone, early in the second generation."""
    start, count = rollout.VllmEngine.start, itertools.count()

    def counting(engine):
        llm = start(engine)

        def step(own=llm.llm_engine.step):
            if (number := next(count)) == 230 and distributed.rank() == 1:
                signal.raise_signal(signal.SIGTERM)
            if number >= 230 and distributed.rank() == 1:
                print("a step after the signal", flush=True)
            return own()

        llm.llm_engine.step = step
        return llm

    return mock.patch.object(rollout.VllmEngine, "start", counting)


@contextlib.contextmanager
def full_disk_on_rank_one():
    write_data = HuggingFaceStorageWriter.write_data

    def failing(self, *arguments):
        if distributed.rank() == 1 and "global_step_4" in str(self.path):
            raise OSError(28, "No space left on device")
        return write_data(self, *arguments)

    with mock.patch.object(HuggingFaceStorageWriter, "write_data", failing):
        try:
            yield
        except ConfigError as error:
            print(f"rank {distributed.rank()} was told: {error}")


@contextlib.contextmanager
def failing(phase, rank):
    with faults.failing(phase, int(rank)), pytest.raises(Exception) as caught:
        yield
    told = "Injected" in str(caught.value) or isinstance(caught.value, distributed.OtherRankFailed)
    assert told, caught.getrepr()
    assert distributed.is_aborted()
    # A program would end here. The next job needs new process groups.
    torch.distributed.destroy_process_group()
    distributed._state.is_aborted = False
    workers.device_mesh.cache_clear()
    torch.distributed.tensor.debug._clear_sharding_prop_cache()


if __name__ == "__main__":
    stages = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    assert Path(workers.__file__).parent.samefile(stages), "these are other stage files"
    with distributed.exiting_together():
        for job in json.loads(Path(sys.argv[1]).read_text()):
            name, *options = job.pop(0).split(":") if "=" not in job[0] else [None]
            fault = globals()[name] if name else contextlib.nullcontext
            torch.manual_seed(1000 + distributed.rank())  # nothing may depend on this generator
            with fault(*options):
                harness.train(job)
