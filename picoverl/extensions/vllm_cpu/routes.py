"""Connects vLLM's record of the experts to the model runner that needs no Triton.

vLLM 0.32 connects it only to the newer runner, which a GPU uses. The routers' hooks, the store
beside the prefix cache and the scheduler's side are all vLLM's own.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np


@contextmanager
def reported_by_the_older_runner() -> Iterator[None]:
    """Let an instance that starts inside the block report its experts, if it has that runner."""
    if os.environ.get("VLLM_USE_V2_MODEL_RUNNER") != "0":
        yield
        return
    from vllm.config import VllmConfig
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    verify = VllmConfig._verify_aux_output_compatibility
    initialize_kv_cache = CPUModelRunner.initialize_kv_cache

    def verify_all_but_the_runner(config: Any) -> None:
        with mock.patch.object(VllmConfig, "use_v2_model_runner", True):
            verify(config)

    def initialize_and_connect(runner: Any, *args: Any, **kwargs: Any) -> None:
        initialize_kv_cache(runner, *args, **kwargs)
        Connection(runner)

    with (
        mock.patch.object(
            VllmConfig, "_verify_aux_output_compatibility", verify_all_but_the_runner
        ),
        mock.patch.object(CPUModelRunner, "initialize_kv_cache", initialize_and_connect),
    ):
        yield


class Connection:
    """Wraps the two halves of a runner's step."""

    def __init__(self, runner: Any) -> None:
        from vllm.distributed.aux_output_connector.worker import get_aux_output_connector

        self.runner = runner
        self.record = get_aux_output_connector(
            runner.model, runner.vllm_config, runner.kv_cache_config
        )
        self.scheduled: Any = None  # the scheduler's output for the step that is under way
        self.own_execute_model = runner.execute_model
        self.own_sample_tokens = runner.sample_tokens
        runner.execute_model = self.execute_model
        runner.sample_tokens = self.sample_tokens

    def execute_model(self, scheduled: Any, *args: Any, **kwargs: Any) -> Any:
        self.scheduled = scheduled
        self.record.begin_step(scheduled.aux_output_connector_metadata)
        return self.own_execute_model(scheduled, *args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        batch = self.runner.input_batch
        requests = list(batch.req_ids)
        counts = [self.scheduled.num_scheduled_tokens[request] for request in requests]
        layout = SimpleNamespace(
            req_ids=requests,
            query_start_loc_np=np.cumsum([0, *counts]),
            num_computed_tokens_np=batch.num_computed_tokens_cpu[: len(requests)].copy(),
        )
        pending = self.record.prepare_output(layout)
        output = self.own_sample_tokens(*args, **kwargs)

        rows = [output.req_id_to_index[request] for request in requests]
        sampled = np.array([len(output.sampled_token_ids[row]) for row in rows])
        pending.enqueue_cpu_copy(sampled, num_rejected=np.zeros_like(sampled))  # none is a draft
        output.aux_output_connector_output = pending.process_output()
        return output
