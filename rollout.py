"""Prompts to responses, on vLLM or on the built-in engine.

`Engine.generate` loads the trainer's weights before it samples, so an engine is never stale. Each
sample is generated on one engine, from a seed that depends only on its place in the batch, and not
on the number of ranks. Token ids go in and come out: nothing is decoded and encoded again.

Shapes are named in data.py.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from config import Config, RolloutConfig
from data import Batch, Prompt
from picoverl import distributed, interrupt
from picoverl.engines import vllm_setup
from picoverl.engines.decoding import SharedPromptDecoder, rows_that_fit, unpacked_decoder
from picoverl.engines.stop_strings import StopStrings, end_rows, stop_strings_of
from picoverl.errors import ConfigError, Problems
from picoverl.forward import attention, cpu
from picoverl.forward.packing import prompt_key
from picoverl.metrics.timing import timed
from picoverl.models.source import ModelSource, drop_weights
from picoverl.models.weight_files import Weights

if TYPE_CHECKING:
    from picoverl.extensions.agents.loop import Agent
    from picoverl.extensions.multi_turn.interaction import Interaction
    from picoverl.extensions.multi_turn.prefix_cache import PrefixCache


@dataclass(frozen=True)
class Sampling:
    """How tokens are drawn. Temperature 0 is greedy."""

    n: int = 1  # samples per prompt
    temperature: float = 0.0
    top_k: int = -1
    top_p: float = 1.0
    reports_kept_ids: bool = False  # the loss needs those, to score the filtered policy
    reports_experts: bool = False  # the actor replays those, under routing replay R3

    @classmethod
    def for_training(cls, cfg: RolloutConfig) -> Self:
        return cls(
            n=cfg.n,
            temperature=cfg.temperature,
            top_k=cfg.top_k,
            top_p=cfg.top_p,
            reports_kept_ids=cfg.is_filtered,
            reports_experts=cfg.enable_rollout_routing_replay,
        )


class Request(NamedTuple):
    prompt_ids: Tensor  # with any earlier turns
    max_tokens: int
    seed: int
    offset: int = 0  # built-in engine only: how many of the seed's random numbers to skip
    stop: tuple[str, ...] = ()  # texts that end it, besides those of rollout.stop


class Response(NamedTuple):
    ids: Tensor  # with the stop token, if one was sampled
    log_probs: Tensor  # under the distribution that the tokens were drawn from
    truncated: bool  # whether it was cut off at the length limit
    kept_ids: Tensor | None = None  # [tokens, K]; only if `Sampling` asks: see `kept_tokens`
    # Only if `Sampling` asks: [the prompt's tokens and all of `ids` but the last, routers, k].
    experts: Tensor | None = None

    def first(self, count: int) -> "Response":
        """Return the response as if it had ended after this many tokens."""
        kept_ids = None if self.kept_ids is None else self.kept_ids[:count]
        experts = self.experts
        if experts is not None:
            experts = experts[: len(experts) - len(self.ids) + count]
        return Response(self.ids[:count], self.log_probs[:count], False, kept_ids, experts)

    @staticmethod
    def join(pieces: Sequence["Response"]) -> "Response":
        """Return a response that was sampled in these pieces."""
        ids, log_probs, truncated, kept_ids, experts = zip(*pieces, strict=True)
        all_kept_ids = None if kept_ids[0] is None else torch.cat(kept_ids)
        all_experts = functools.reduce(joined_experts, experts)
        return Response(
            torch.cat(ids), torch.cat(log_probs), truncated[-1], all_kept_ids, all_experts
        )


def joined_experts(earlier: Tensor | None, later: Tensor | None) -> Tensor | None:
    """Return the experts of a sample that went on in a later request.

    That request may have run the earlier tokens again, but they were sampled with `earlier`.
    """
    if earlier is None or later is None:
        return later
    return torch.cat([earlier, later[len(earlier) :]])


class Engine(ABC):
    """To add an engine, write `load`, `complete` and `sleep`, and put it in `ENGINES`."""

    can_report_kept_ids = False  # whether it can serve a run with rollout.top_k

    def __init__(
        self, config: Config, model: ModelSource, interaction: "Interaction | None"
    ) -> None:
        self.config = config
        self.interaction = interaction
        self.metrics: dict[str, float] = {}  # of the last `awake` block, and equal on all ranks
        self.dtype = distributed.dtype_of(config.rollout.dtype)
        self.meta_model = model.meta_model(self.dtype)  # the architecture, with no weights
        self.stop_ids = [] if config.rollout.ignore_eos else model.stop_ids
        self.tokenizer = model.tokenizer
        # The ranks of a tensor-parallel ("tp") group make up one engine, and get the same requests.
        self.tp_size = config.rollout.tensor_model_parallel_size
        self.mesh = distributed.Mesh(tp=self.tp_size)
        if self.tp_size > 1:
            self.mesh.group("tp")  # all ranks must make the groups together, so do it now
        self.lora: Any = None  # takes a LoRA adapter without merging it, if this engine can
        if model.adapter and not config.model.lora.merge:
            from picoverl.extensions.lora import sync

            self.lora = sync.receiver_for(self, model)

    @timed("gen")
    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, weights: Weights
    ) -> Batch:
        """Draw `sampling.n` samples for each prompt. Every rank returns the whole batch."""
        if self.interaction:  # tools or an environment answer the model
            from picoverl.extensions.multi_turn import turn_loop

            return turn_loop.generate(self, prompts, sampling, seed, weights)

        # The batch has a row for each sample, and each engine takes an equal range of the rows.
        rows = distributed.share(len(prompts) * sampling.n, self.tp_size)
        requests = []
        for row in rows:
            slot, index = divmod(row, sampling.n)
            sample_seed = distributed.derive_seed(seed, slot, index)
            max_tokens = self.config.data.max_response_length
            requests.append(Request(prompts[slot].ids, max_tokens, sample_seed))

        # A signal may cut generation short anywhere, unless that would split a group of ranks.
        with self.awake(weights), interrupt.interruptible(self.tp_size == 1):
            responses = self.complete(requests, sampling) if requests else []
        responses = list(map(self.cut_at_stop, responses))

        local_responses = dict(zip(rows, responses, strict=True))
        if self.mesh.rank("tp") > 0:  # the group's first rank has the same responses
            local_responses = {}
        return gather_batch(prompts, sampling.n, local_responses)

    def stop_strings(self, own_texts: tuple[str, ...]) -> StopStrings | None:
        """Return the strings that end a request which has these as its `stop`."""
        texts = self.config.rollout.stop + own_texts
        return stop_strings_of(texts, self.tokenizer) if texts else None

    def cut_at_stop(
        self, response: Response, own_texts: tuple[str, ...] = (), earlier: Tensor | None = None
    ) -> Response:
        """End a response at its first stop string, which an engine may notice some tokens late."""
        stop_strings = self.stop_strings(own_texts)
        return stop_strings.cut(response, earlier) if stop_strings else response

    @contextmanager
    def awake(self, weights: Weights) -> Iterator[None]:
        """Hold these weights inside the block, and sleep after it.

        An exception skips the sleep: the run is ending, and the engine may be in mid-step.
        """
        if self.lora:
            with self.lora.loaded(weights):
                yield
        else:
            self.load(checked_weights(self.meta_model, weights))
            yield
        self.sleep()

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Wake up with these weights, and forget everything that older ones computed."""

    @abstractmethod
    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        """Return a response to each request."""

    @abstractmethod
    def sleep(self) -> None:
        """Hand the device's memory back to the trainer."""

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        """Yield a message for each setting that this engine cannot use."""
        yield from ()


def checked_weights(model: nn.Module, weights: Weights) -> Weights:
    """Pass the weights on, and raise unless they are exactly the model's.

    vLLM would only warn of a missing tensor, and go on with its old value.
    """
    missing = set(model.state_dict())
    for name, tensor in weights:
        if name not in missing:
            raise RuntimeError(f"The engine was sent an unknown tensor, {name}.")
        missing.remove(name)
        yield name, tensor
    if missing:
        raise RuntimeError(f"The engine was not sent {sorted(missing)}.")


def gather_batch(prompts: Sequence[Prompt], n: int, responses: dict[int, Response]) -> Batch:
    """Gather every rank's responses, given by row, into one batch of `n` samples per prompt.

    Each rank fills its own rows of a zero tensor, so a sum over the ranks gathers them.
    """
    size = len(prompts) * n
    lengths = torch.zeros(size, dtype=torch.int64)
    truncated = torch.zeros(size, dtype=torch.int64)
    for row, response in responses.items():
        lengths[row] = len(response.ids)
        truncated[row] = response.truncated
    distributed.total(lengths)  # an all-reduce, in place
    distributed.total(truncated)

    is_token = torch.arange(int(lengths.max())) < lengths[:, None]
    ids = torch.zeros(is_token.shape, dtype=torch.int64)
    log_probs = torch.zeros(is_token.shape)
    for row, response in responses.items():
        ids[row, : len(response.ids)] = response.ids
        log_probs[row, : len(response.ids)] = response.log_probs

    # These are all-reduces too, which send only the tokens and not the padding.
    ids = distributed.gather_tokens(ids, is_token)
    log_probs = distributed.gather_tokens(log_probs, is_token)

    if log_probs.isnan().any():
        raise ConfigError(
            "The engine's logits are not finite. A model may overflow in float16: then set "
            "model.dtype=bfloat16. If training has diverged, lower actor.optim.lr."
        )

    kept_ids = None
    has_kept_ids = any(response.kept_ids is not None for response in responses.values())
    if distributed.any_rank(has_kept_ids):
        from picoverl.extensions import filtering

        kept_ids = filtering.gather(responses, is_token)

    experts = None
    has_experts = any(response.experts is not None for response in responses.values())
    if distributed.any_rank(has_experts):
        from picoverl.extensions import routing_replay

        experts = routing_replay.gather(responses, n, size)

    group = torch.arange(size) // n
    return Batch(
        prompts=[prompts[slot] for slot in group.tolist()],
        group=group,
        response_ids=ids,
        lengths=lengths,
        mask=is_token,
        truncated=truncated.bool(),
        rollout_log_probs=log_probs,
        kept_ids=kept_ids,
        experts=experts,
    )


class StreamingEngine(Engine):
    """An engine that takes new requests while others run. Multi-turn runs make use of that."""

    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        request_ids = [self.submit(request, sampling) for request in requests]
        finished: dict[str, Response] = {}
        while len(finished) < len(request_ids):
            finished |= self.poll()
        return [finished[request_id] for request_id in request_ids]

    @abstractmethod
    def submit(self, request: Request, sampling: Sampling) -> str:
        """Start a request, and return its id."""

    @abstractmethod
    def poll(self) -> dict[str, Response]:
        """Work for a short while, and return the responses that have finished, by id."""


# vLLM

VLLM_STEPS_PER_POLL = 32  # decoding steps between checks for signals and stop strings
_request_numbers = itertools.count()


class VllmEngine(StreamingEngine):
    """vLLM inside each rank's process. On a GPU it sleeps while the trainer works."""

    can_report_kept_ids = True

    def __init__(
        self, config: Config, model: ModelSource, interaction: "Interaction | None"
    ) -> None:
        super().__init__(config, model, interaction)
        self.can_sleep = distributed.has_gpu()
        if self.lora and config.generating_ranks:  # no trainer needs the room, so keep the base
            self.can_sleep = False
        self.is_asleep = False
        self.running: dict[str, Request] = {}  # the unfinished requests, by id
        self.model = vllm_setup.VllmModel(model)
        self.kept_places = vllm_setup.kept_places(config.rollout.top_k, model)
        self.llm = self.start()
        if self.lora:
            self.lora.prepare(self.llm)
        self.sleep()

    def options(self) -> dict[str, Any]:
        """Return the arguments of `vllm.LLM`."""
        config, cfg = self.config, self.config.rollout
        options: dict[str, Any] = {
            "model": self.model.folder(),
            "trust_remote_code": self.model.source.trust_remote_code,
            "dtype": str(self.dtype).removeprefix("torch."),
            "load_format": "dummy",  # the weights come from the trainer
            "skip_tokenizer_init": True,  # token ids in, token ids out
            "generation_config": "vllm",  # inherit no sampling settings from the checkpoint
            "logprobs_mode": "processed_logprobs",  # after the temperature
            "distributed_executor_backend": "external_launcher",  # run in torchrun's ranks
            "tensor_parallel_size": self.tp_size,
            "distributed_timeout_seconds": config.trainer.nccl_timeout,
            "seed": self.mesh.rank("dp"),
            "max_model_len": config.data.max_prompt_length + config.data.max_response_length,
            "max_num_seqs": cfg.max_num_seqs,
            "enable_sleep_mode": self.can_sleep,
            "gpu_memory_utilization": cfg.gpu_memory_utilization,
            "enforce_eager": cfg.enforce_eager,
        }
        options |= vllm_setup.optional_settings(config, self.model.source)
        options |= self.model.extra_options(self.dtype, options["max_model_len"])
        if self.lora:
            options |= self.lora.options(options["model"])
        options |= cfg.engine_kwargs.vllm
        if config.model.head_dtype == "float32":
            options["hf_overrides"] = options.get("hf_overrides", {}) | {"head_dtype": "float32"}
        return options

    def start(self) -> Any:
        """Return a `vllm.LLM` with dummy weights."""
        return vllm_setup.start(self.options())

    def load(self, weights: Weights) -> None:
        """Stream the weights into vLLM. Each is gathered from FSDP only when vLLM asks for it."""
        weights = self.model.with_vllm_names(weights, self.llm)
        if self.is_asleep:
            distributed.empty_cache()
            self.llm.wake_up(tags=["weights"])
        # vLLM's worker is in this process, so this is a plain call and nothing is pickled.
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self.is_asleep:  # the KV cache wakes last, to leave room for the gathered tensors
            distributed.empty_cache()
            self.llm.wake_up(tags=["kv_cache"])
            self.is_asleep = False
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds the old weights' keys.")

    def sleep(self) -> None:
        if self.can_sleep:
            self.llm.sleep(level=2)  # frees the KV cache, and discards the weights too
            self.is_asleep = True

    @contextmanager
    def awake(self, weights: Weights) -> Iterator[None]:
        try:
            with super().awake(weights):
                yield
        finally:  # after an error or a signal, a later run must not find these still running
            if self.running:
                self.llm.llm_engine.abort_request(list(self.running))
                self.running.clear()

    def submit(self, request: Request, sampling: Sampling) -> str:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        output_kind = RequestOutputKind.FINAL_ONLY
        if self.stop_strings(request.stop):  # `poll` looks for them in the unfinished output
            output_kind = RequestOutputKind.CUMULATIVE
        parameters = SamplingParams(
            **vllm_sampling_options(request, sampling, self.stop_ids, self.kept_places),
            flat_logprobs=True,  # a list, and not a dict for each token
            output_kind=output_kind,
        )
        request_id = str(next(_request_numbers))
        prompt = vllm_setup.rendered_prompt(self.llm, request.prompt_ids)
        self.running[request_id] = request
        adapter = self.lora.request if self.lora else None
        self.llm.llm_engine.add_request(request_id, prompt, parameters, lora_request=adapter)
        return request_id

    def poll(self) -> dict[str, Response]:
        engine = self.llm.llm_engine
        if self.tp_size > 1:
            interrupt.check_within(self.mesh.group("tp"))
        latest = {}
        for _ in range(VLLM_STEPS_PER_POLL):
            if not engine.has_unfinished_requests():
                break
            for result in engine.step():
                latest[result.request_id] = result.outputs[0]

        finished = {}
        for request_id, output in latest.items():
            if output.finish_reason not in ("stop", "length", None):
                raise RuntimeError(f"vLLM ended a request with: {output.finish_reason}.")
            is_running = output.finish_reason is None
            if is_running:
                stop_strings = self.stop_strings(self.running[request_id].stop)
                assert stop_strings
                if not stop_strings.occur_in_last(VLLM_STEPS_PER_POLL, output.token_ids):
                    continue
            finished[request_id] = self.as_response(request_id, output)
            if is_running:
                engine.abort_request([request_id])
            del self.running[request_id]
        return finished

    def as_response(self, request_id: str, output: Any) -> Response:
        """Convert the `CompletionOutput` of a request that has ended, or has met a stop string."""
        log_probs, kept_ids = vllm_setup.read_log_probs(output.logprobs)
        truncated = output.finish_reason == "length"
        return Response(torch.tensor(output.token_ids), log_probs, truncated, kept_ids)

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        return vllm_setup.problems(config)


def vllm_sampling_options(
    request: Request, sampling: Sampling, stop_ids: list[int], kept_places: int
) -> dict[str, Any]:
    """Return the arguments of vLLM's `SamplingParams` for one sample."""
    return {
        "temperature": sampling.temperature,
        "top_k": sampling.top_k,
        "top_p": sampling.top_p,
        "seed": request.seed,
        "max_tokens": request.max_tokens,
        "ignore_eos": True,  # stop at our ids, and at none of vLLM's choosing
        "stop_token_ids": stop_ids,
        # How many of the likeliest tokens' log-probabilities to return, besides the sampled one's.
        "logprobs": kept_places if sampling.reports_kept_ids else 0,
        "detokenize": False,
    }


# The built-in engine


class BuiltinEngine(Engine):
    """Decodes with transformers' model. It runs a group's prompt once, and drops finished rows."""

    can_report_kept_ids = True

    def __init__(
        self,
        config: Config,
        model: ModelSource,
        interaction: "Interaction | None",
        is_packed: bool,
    ) -> None:
        super().__init__(config, model, interaction)
        self.model = self.meta_model  # it has weights while the engine is awake
        # A decoder holds the KV cache of some rows, and returns the logits of their next tokens.
        self.make_decoder: Any = SharedPromptDecoder
        if not is_packed:
            self.make_decoder = unpacked_decoder(model.empty_policy())
        attention.choose(self.model, attention.NAME if is_packed else "eager")
        self.prefix_cache: PrefixCache | None = None  # only multi-turn and async runs set it
        max_length = config.data.max_prompt_length + config.data.max_response_length
        self.cache_bytes_per_row = max_length * model.cache_elements_per_token * self.dtype.itemsize
        self.max_rows = config.rollout.max_num_seqs

    def load(self, weights: Weights) -> None:
        if self.config.rollout.quantization:
            from picoverl.extensions import precision

            weights = precision.rounded_to_fp8(self.model, weights)
        self.wake(dict(weights))

    def wake(self, state: dict[str, Tensor]) -> None:
        self.model.load_state_dict(state, assign=True)
        self.model.to(distributed.device())
        cpu.reorder_weights(self.model)
        self.prefix_cache = None
        self.max_rows = rows_that_fit(self.cache_bytes_per_row, self.config.rollout.max_num_seqs)

    def sleep(self) -> None:
        self.prefix_cache = None
        drop_weights(self.model)
        cpu.reorder_weights(self.model)  # with no weights, this drops the reordered copies

    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        # Sorting makes equal prompts neighbours, so that the decoder can share them.
        order = sorted(range(len(requests)), key=lambda row: prompt_key(requests[row].prompt_ids))
        responses: dict[int, Response] = {}
        for start in range(0, len(order), self.max_rows):
            rows = order[start : start + self.max_rows]
            decoded = self.decode([requests[row] for row in rows], sampling)
            responses.update(zip(rows, decoded, strict=True))
        return [responses[row] for row in range(len(requests))]

    @torch.inference_mode()
    def decode(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        """Sample for these requests together, one token at a time."""
        device = distributed.device()
        limits = torch.tensor([request.max_tokens for request in requests], device=device)
        longest = int(limits.max())
        stop_ids = torch.tensor(self.stop_ids, dtype=torch.int64, device=device)
        stop_strings = [self.stop_strings(request.stop) for request in requests]
        # Each sample draws from its own generator, so that no sample depends on another.
        uniform = torch.stack([random_numbers(request, longest) for request in requests]).to(device)

        ids = torch.zeros(len(requests), longest, dtype=torch.int64, device=device)
        log_probs = torch.zeros(len(requests), longest, device=device)
        lengths = torch.zeros(len(requests), dtype=torch.int64, device=device)
        kept_ids = None
        if sampling.reports_kept_ids:
            kept_ids = ids.new_full((*ids.shape, sampling.top_k), -1, dtype=torch.int32)
        live = torch.arange(len(requests), device=device)  # the rows that have not finished

        prompts = [request.prompt_ids for request in requests]
        decoder = self.make_decoder(self.model, prompts, longest, self.prefix_cache)
        logits = decoder.start()
        for t in range(longest):
            tokens, token_log_probs = sample_tokens(logits, sampling, uniform[live, t])
            ids[live, t] = tokens
            log_probs[live, t] = token_log_probs
            lengths[live] += 1
            if kept_ids is not None:
                choices = kept_tokens(logits / sampling.temperature, sampling)
                kept_ids[live, t, : choices.shape[1]] = choices.int()

            is_finished = torch.isin(tokens, stop_ids) | (limits[live] == t + 1)
            if any(stop_strings):
                is_finished |= end_rows(stop_strings, ids[:, : t + 1], live)
            if is_finished.any():
                kept = decoder.keep(~is_finished)
                live, tokens = live[kept], tokens[kept]
            if len(live) == 0:
                break
            logits = decoder.advance(tokens)

        ids, log_probs = ids.cpu(), log_probs.cpu()
        if kept_ids is not None:
            kept_ids = kept_ids.cpu()
        responses = []
        for row, length in enumerate(lengths.tolist()):
            truncated = int(ids[row, length - 1]) not in self.stop_ids
            response = Response(ids[row, :length], log_probs[row, :length], truncated)
            if kept_ids is not None:
                response = response._replace(kept_ids=kept_ids[row, :length])
            responses.append(response)
        return responses

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        if config.rollout.tensor_model_parallel_size > 1:
            yield "rollout.tensor_model_parallel_size above 1 needs rollout.name=vllm."


def random_numbers(request: Request, count: int) -> Tensor:
    """Return a uniform number for each token that a request may sample."""
    generator = distributed.generator(request.seed)
    return torch.rand(request.offset + count, generator=generator)[request.offset :]


def sample_tokens(logits: Tensor, sampling: Sampling, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token and its log-probability for each row, by inverting the distribution's CDF."""
    if sampling.temperature == 0:
        log_probs, tokens = logits.log_softmax(-1).max(-1)
        return tokens, log_probs
    logits = logits / sampling.temperature
    if sampling.top_k > 0 or sampling.top_p < 1:
        ids = kept_tokens(logits, sampling)
        ids = torch.where(ids < 0, ids[:, :1], ids)  # the likeliest token stands in for padding
        logits = torch.full_like(logits, -torch.inf).scatter_(-1, ids, logits.gather(-1, ids))
    probs = logits.softmax(-1)
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    tokens.clamp_(max=probs.shape[-1] - 1)  # NaN finds no token, and `gather_batch` reports it
    return tokens[:, 0], probs.gather(-1, tokens)[:, 0].log()


def kept_tokens(logits: Tensor, sampling: Sampling) -> Tensor:
    """Return the ids that top-k and then top-p keep, likeliest first, and padded with -1."""
    count = logits.shape[-1]
    if sampling.top_k > 0:
        count = min(count, sampling.top_k)
    top_logits, ids = logits.topk(count)
    if sampling.top_p < 1:
        probs = top_logits.softmax(-1)
        ids.masked_fill_(probs.cumsum(-1) - probs >= sampling.top_p, -1)
    return ids


# Choosing an engine

ENGINES: dict[str, type[Engine]] = {"vllm": VllmEngine, "hf": BuiltinEngine}


def engine_name(config: Config, on_gpu: bool) -> str:
    """Return a key of `ENGINES`, or "servers"."""
    name = config.rollout.name
    if config.rollout.server_urls or (name == "sglang" and name not in ENGINES):
        return "servers"
    if name == "auto":
        return "vllm" if vllm_setup.has_real_kernels(on_gpu) else "hf"
    return name


def engine_class(name: str) -> type[Engine]:
    if name == "servers":
        from picoverl.extensions.servers import ServerEngine

        return ServerEngine
    return ENGINES[name]


def make_engine(
    config: Config, model: ModelSource, is_packed: bool, interaction: "Interaction | None"
) -> Engine:
    engine = engine_class(engine_name(config, distributed.has_gpu()))
    if config.model.mtp.enable_rollout:
        from picoverl.extensions.mtp.engine import DraftingEngine

        engine = DraftingEngine
    if config.rollout.enable_rollout_routing_replay:
        from picoverl.extensions import routed_engines

        engine = routed_engines.ENGINES[engine]
    if issubclass(engine, BuiltinEngine):  # it must run the same kind of pass as the trainer
        return engine(config, model, interaction, is_packed)
    return engine(config, model, interaction)


def make_interaction(
    config: Config, policy: ModelSource | None, problems: Problems
) -> "Interaction | None":
    """Load the tools or the environment that answer the model, in a multi-turn run."""
    if policy and config.rollout.multi_turn.enable:
        from picoverl.extensions.multi_turn.interaction import Interaction

        with problems.collect():
            return Interaction(config, policy)
    return None


def make_agent(config: Config, policy: ModelSource | None, problems: Problems) -> "Agent | None":
    """Load the user's own program, in a run that trains one."""
    if policy and config.rollout.agent.path:
        from picoverl.extensions.agents.loop import Agent

        with problems.collect():
            return Agent(config, policy)
    return None


def problems(config: Config, on_gpu: bool) -> Iterator[str]:
    """Yield a message for each setting that the chosen engine cannot use."""
    name = engine_name(config, on_gpu)
    if config.rollout.quantization:
        from picoverl.extensions import precision

        yield from precision.fp8_problems(config, name, on_gpu)
    if name not in ENGINES and name != "servers":
        from picoverl.extensions import verl  # the name may be one of verl's

        yield verl.unknown_choice("rollout.name", name, sorted({*ENGINES, "sglang"}))
        return

    engine = engine_class(name)
    yield from engine.problems(config)
    if config.rollout.enable_rollout_routing_replay:
        from picoverl.extensions import routed_engines

        yield from routed_engines.problems(config, engine)
    if config.rollout.is_filtered and not engine.can_report_kept_ids:
        yield (
            "rollout.top_k needs an engine that reports the tokens that it kept, and "
            f"rollout.name={name} does not. Change one of them."
        )
