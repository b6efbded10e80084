"""The further stand-ins that vLLM's older model runner needs, which is not written in Triton.

vLLM 0.34 removed that runner.
"""

from typing import Any

import torch
from torch import Tensor

from picoverl.extensions.vllm_cpu import drafting


def install() -> None:
    """Patch the imported vLLM to call the functions below, and those for drafting."""
    from vllm.utils import cpu_triton_utils

    cpu_triton_utils._compute_slot_mapping_kernel_impl = find_slots
    c_operators: Any = torch.ops._C
    c_operators.fused_gumbel_argmax = sample
    c_operators.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
    drafting.install()


def find_slots(
    _num_tokens: int,
    _max_num_tokens: int,
    query_start_loc: Tensor,
    positions: Tensor,
    block_table: Tensor,
    _stride: int,
    slots: Tensor,
    KV_CACHE_BLOCK_SIZE: int,
    *_: Any,
    **__: Any,
) -> None:
    """Write each new token's place in the cache into `slots`."""
    request_of_token = torch.repeat_interleave(query_start_loc.diff().long())
    count = len(request_of_token)
    positions = positions[:count]
    blocks = block_table[request_of_token, positions // KV_CACHE_BLOCK_SIZE].long()
    slots[:count] = blocks * KV_CACHE_BLOCK_SIZE + positions % KV_CACHE_BLOCK_SIZE


def sample(logits: Tensor, seeds: Tensor) -> Tensor:
    """Return a token for each row, by inverting the distribution's CDF."""
    draws = []
    for seed in seeds.tolist():
        draws.append(torch.rand(1, generator=torch.Generator().manual_seed(seed)))
    cumulative = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, torch.stack(draws) * cumulative[:, -1:], right=True)[:, 0]


def allow_chunked_prefill() -> None:
    """Keep a request from using its random generator until its whole prompt has been run.

    vLLM samples after each chunk of a prompt and then rewinds the request's generator, which only
    a GPU's generator allows.
    """
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    def sample_tokens(runner: Any, *args: Any, **kwargs: Any) -> Any:
        generators = runner.input_batch.generators
        is_in_prefill = runner.discard_request_mask.np
        withheld = {}
        for row in list(generators):
            if is_in_prefill[row]:
                withheld[row] = generators.pop(row)
        try:
            return super(CPUModelRunner, runner).sample_tokens(*args, **kwargs)
        finally:
            generators.update(withheld)

    CPUModelRunner.sample_tokens = sample_tokens
