"""The built-in engine's loop over tokens, for some requests that it decodes together."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from picoverl import distributed
from picoverl.engines.stop_strings import StopStrings
from picoverl.engines.vllm_requests import Request

Sample = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # of logits and uniform numbers


@torch.inference_mode()
def decode(
    make_decoder: Callable[[list[Tensor], Tensor, int], Any],
    requests: Sequence[Request],
    generators: Sequence[torch.Generator],
    sample: Sample,
    stop_ids: list[int],
    stop_strings: StopStrings,
) -> list[tuple[Tensor, Tensor, bool]]:
    """Ids, log-probabilities and whether it was cut off. Equal prompts must be neighbours."""
    prompts, prompt_of_row = [requests[0].prompt_ids], []
    for request in requests:
        if not torch.equal(request.prompt_ids, prompts[-1]):
            prompts.append(request.prompt_ids)
        prompt_of_row.append(len(prompts) - 1)
    device, limits = distributed.device(), [request.max_tokens for request in requests]
    shape, max_tokens = (len(requests), max(limits)), torch.tensor(limits, device=device)
    decoder = make_decoder(prompts, torch.tensor(prompt_of_row), shape[1])
    # Drawn up front from each sample's own generator, so that no sample depends on another.
    uniform = torch.stack([torch.rand(shape[1], generator=g) for g in generators]).to(device)

    ids = torch.zeros(shape, dtype=torch.int64, device=device)
    log_probs = torch.zeros(shape, device=device)
    lengths = torch.zeros(shape[0], dtype=torch.int64, device=device)
    stops = torch.tensor(stop_ids, dtype=torch.int64, device=device)
    live = torch.arange(shape[0], device=device)
    logits = decoder.start()
    for t in range(shape[1]):
        tokens, log_probs[live, t] = sample(logits, uniform[live, t])
        ids[live, t] = tokens
        lengths[live] += 1
        is_over = torch.isin(tokens, stops) | (max_tokens[live] == t + 1)
        is_over |= stop_strings.end_each_of(ids, live, t + 1)
        if is_over.any():
            order = decoder.keep(~is_over)
            live, tokens = live[order], tokens[order]
        if len(live) == 0:
            break
        logits = decoder.advance(tokens)

    rows = zip(ids.cpu(), log_probs.cpu(), lengths.tolist(), strict=True)
    return [(x[:n], p[:n], int(x[n - 1]) not in stop_ids) for x, p, n in rows]
