"""A script for `harness.launch`, whose actors would send every token to the wrong experts.

Such a run agrees with a plain replay only if R3 gives it the engine's choice at every token and
layer. A job may begin with `shifted:DIMENSION`, which spoils what vLLM reports.
"""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import harness
import torch

import rollout
import workers
from picoverl import distributed
from picoverl.engines import vllm_setup
from picoverl.extensions import routed_engines, routing_replay


def misrouting():
    """Replace the actor's own choices, but not the scores that weight the experts."""
    choose = routing_replay.Replay._choose

    def choose_the_first(replay, router, choice):
        return choose(replay, router, torch.arange(choice.shape[1]).to(choice).expand_as(choice))

    return mock.patch.object(routing_replay.Replay, "_choose", choose_the_first)


def saving_batches():
    """Leave each step's batch in the run folder, with the weights from before its update."""
    update = workers.Actor.update

    def save_and_update(actor, batch, step):
        weights = {name: tensor.clone().cpu() for name, tensor in actor.weights(torch.float32)}
        if distributed.rank() == 0:
            folder = Path(actor.config.trainer.default_local_dir)
            torch.save((weights, batch), folder / f"batch-{step}")
        return update(actor, batch, step)

    return mock.patch.object(workers.Actor, "update", save_and_update)


def shifted(dimension):
    as_response = routed_engines.RoutedVllmEngine.as_response

    def shift(engine, *arguments):
        response = as_response(engine, *arguments)
        return response._replace(experts=response.experts.roll(1, int(dimension)))

    return mock.patch.object(routed_engines.RoutedVllmEngine, "as_response", shift)


@contextlib.contextmanager
def preempted():
    """Check that vLLM ran out of cache, and had to start some requests again."""
    vllm_setup.import_vllm()
    from vllm.v1.core.sched.scheduler import Scheduler

    preempt = Scheduler._preempt_request
    with mock.patch.object(Scheduler, "_preempt_request", autospec=True) as spy:
        spy.side_effect = preempt
        yield
    assert spy.called


@contextlib.contextmanager
def a_pass_ahead():
    """Have vLLM begin each pass before it has read the last, as on a GPU, and poll it often."""
    vllm_setup.import_vllm()
    from vllm.platforms import current_platform

    platform = type(current_platform)
    update = platform.check_and_update_config

    def update_and_overlap(config):
        update(config)
        config.scheduler_config.async_scheduling = True

    with (
        mock.patch.object(platform, "check_and_update_config", staticmethod(update_and_overlap)),
        mock.patch.object(rollout, "VLLM_STEPS_PER_POLL", 2),
    ):
        yield
    _, llm = vllm_setup._instances[-1]
    assert llm.llm_engine.engine_core.engine_core.batch_queue_size == 2


if __name__ == "__main__":
    with distributed.exiting_together(), misrouting(), saving_batches():
        for job in json.loads(Path(sys.argv[1]).read_text()):
            name, *options = job.pop(0).split(":") if "=" not in job[0] else [None]
            with globals()[name](*options) if name else contextlib.nullcontext():
                harness.train(job)
