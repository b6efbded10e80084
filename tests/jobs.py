"""The script that `harness.launch` starts. A job is a run's arguments, after an optional fault."""

import contextlib
import json
import os
import sys
from pathlib import Path
from unittest import mock

import harness
import torch
from torch.distributed.checkpoint import HuggingFaceStorageWriter

import workers
from picoverl import distributed
from picoverl.errors import ConfigError
from picoverl.models import offload


def infinite_gradient_on_rank_one():
    optimizer_step = workers.Learner.optimizer_step

    def poisoned(self, steps_done):
        if distributed.rank() == 1 and steps_done == 1:
            offload.local(self.parameters[0].grad).view(-1)[0] = torch.inf
        return optimizer_step(self, steps_done)

    return mock.patch.object(workers.Learner, "optimizer_step", poisoned)


def dying_once_on_rank_one():
    update = workers.Actor.update

    def dying(self, batch, step):
        if distributed.rank() == 1 and not Path("died").exists():
            Path("died").touch()
            os._exit(1)
        return update(self, batch, step)

    return mock.patch.object(workers.Actor, "update", dying)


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


if __name__ == "__main__":
    stages = os.environ["PYTHONPATH"].split(os.pathsep)[0]
    assert Path(workers.__file__).parent.samefile(stages), "these are other stage files"
    with distributed.ending_together():
        for job in json.loads(Path(sys.argv[1]).read_text()):
            fault = globals()[job.pop(0)] if "=" not in job[0] else contextlib.nullcontext
            torch.manual_seed(1000 + distributed.rank())  # nothing may depend on this generator
            with fault():
                harness.train(job)
