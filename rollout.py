"""Prompts to responses, on vLLM or on the built-in engine.

The only way to generate is `Engine.generate`, and it always loads the trainer's weights first,
so an engine cannot be stale. Each sample has its own seed and is generated on one engine, so
the samples do not depend on the number of ranks. Shapes are named in data.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from config import Config
from data import Batch, Prompt
from picoverl import attention, distributed, interrupt, vllm_setup
from picoverl.decoding import PlainDecoder, SharedPromptDecoder
from picoverl.errors import ConfigError
from picoverl.models import ModelSource, drop_weights
from picoverl.weight_files import Weights, as_stored


@dataclass(frozen=True)
class Sampling:
    """All that decides how tokens are drawn. Temperature 0 is greedy."""

    n: int = 1
    temperature: float = 0.0
    top_k: int = -1
    top_p: float = 1.0


class Request(NamedTuple):
    group: int
    prompt_ids: Tensor
    seed: int


class Response(NamedTuple):
    ids: Tensor  # with the stop token, if one was sampled
    log_probs: Tensor  # under the distribution that they were drawn from
    truncated: bool


class Engine(ABC):
    """To add an engine, write `load`, `complete` and `sleep`."""

    def __init__(self, config: Config, model: ModelSource) -> None:
        self.config = config
        self.dtype = distributed.dtype_of(config.rollout.dtype)
        self.skeleton = model.skeleton(self.dtype)
        self.max_tokens = config.data.max_response_length
        self.stop_ids = [] if config.rollout.ignore_eos else model.stop_ids
        self.ranks = config.rollout.tensor_model_parallel_size

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Wake up with these weights, and remember nothing that was computed with older ones."""

    @abstractmethod
    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        """A response to each request."""

    @abstractmethod
    def sleep(self) -> None:
        """Hand the device's memory back to the trainer."""

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, weights: Weights
    ) -> Batch:
        """`sampling.n` samples for each prompt. Every rank returns the whole batch."""
        requests = [
            Request(slot, prompt.ids, distributed.derive_seed(seed, slot, index))
            for slot, prompt in enumerate(prompts)
            for index in range(sampling.n)
        ]
        rows = distributed.share(len(requests), self.ranks)
        self.load(self._checked(weights))
        with interrupt.abandonable(self.ranks == 1):
            responses = self.complete([requests[row] for row in rows], sampling) if rows else []
        self.sleep()
        # The ranks of a tensor-parallel engine hold the same responses, so one reports them.
        is_reporter = distributed.rank() % self.ranks == 0
        own = dict(zip(rows, responses, strict=True)) if is_reporter else {}
        return self._gather([prompts[each.group] for each in requests], sampling.n, own)

    def _checked(self, weights: Weights) -> Weights:
        """vLLM only warns of a tensor that was left out, and goes on with the old one."""
        missing = set(self.skeleton.state_dict())
        for name, tensor in weights:
            if name not in missing:
                raise RuntimeError(f"The engine was sent an unknown tensor, {name}.")
            missing.remove(name)
            yield name, tensor
        if missing:
            raise RuntimeError(f"The engine was not sent {sorted(missing)}.")

    def _gather(self, prompts: list[Prompt], n: int, own: dict[int, Response]) -> Batch:
        ends = torch.zeros(len(prompts), 2, dtype=torch.int64)
        for row, response in own.items():
            ends[row] = torch.tensor([len(response.ids), response.truncated])
        lengths, truncated = distributed.total(ends).unbind(1)
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        ids, log_probs = torch.zeros(mask.shape, dtype=torch.int64), torch.zeros(mask.shape)
        for row, response in own.items():
            ids[row, : len(response.ids)] = response.ids
            log_probs[row, : len(response.ids)] = response.log_probs
        return Batch(
            prompts=prompts,
            group=torch.arange(len(prompts)) // n,
            response_ids=distributed.gather_tokens(ids, mask),
            lengths=lengths,
            mask=mask,
            truncated=truncated.bool(),
            rollout_log_probs=distributed.gather_tokens(log_probs, mask),
        )


class VllmEngine(Engine):
    """vLLM inside each rank. On a GPU it sleeps while the trainer works."""

    def __init__(self, config: Config, model: ModelSource) -> None:
        super().__init__(config, model)
        rollout = config.rollout
        max_length = config.data.max_prompt_length + self.max_tokens
        self.can_sleep = torch.cuda.is_available()
        options = {
            "model": vllm_setup.config_folder(model)
            if config.model.override_config
            else model.path,
            "trust_remote_code": model.trust_remote_code,
            "dtype": str(self.dtype).removeprefix("torch."),
            "load_format": "dummy",  # the weights come from the trainer
            "skip_tokenizer_init": True,  # token ids in, token ids out
            "generation_config": "vllm",  # inherit no sampling settings from the checkpoint
            "logprobs_mode": "processed_logprobs",  # after the temperature
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": self.ranks,
            "distributed_timeout_seconds": config.trainer.nccl_timeout,
            "seed": distributed.rank() // self.ranks,
            "max_model_len": max_length,
            "max_num_seqs": rollout.max_num_seqs,
            "enable_sleep_mode": self.can_sleep,
            "gpu_memory_utilization": rollout.gpu_memory_utilization,
            "enforce_eager": rollout.enforce_eager,
        }
        cache_bytes = model.cache_numbers_per_token * self.dtype.itemsize
        torch.cuda.empty_cache()
        self.llm = vllm_setup.start(options, rollout.engine_kwargs.vllm, cache_bytes * max_length)
        # A tied head is sent too, as vLLM may repack it. But some of its models have none.
        (modules,) = self.llm.apply_model(lambda own: [name for name, _ in own.named_modules()])
        has_head = any(name.endswith("lm_head") for name in modules)
        self.skips_head = not has_head and model.text_config.tie_word_embeddings
        self.is_asleep = False
        self.sleep()

    def load(self, weights: Weights) -> None:
        if self.skips_head:
            weights = (each for each in weights if each[0] != "lm_head.weight")
        weights = as_stored(weights, self.skeleton)
        # The cache wakes last, so that there is room for the tensors being gathered.
        if self.is_asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["weights"])
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        if self.is_asleep:
            torch.cuda.empty_cache()
            self.llm.wake_up(tags=["kv_cache"])
            self.is_asleep = False
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache, which holds the old weights' keys.")

    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": request.prompt_ids.tolist()} for request in requests]
        parameters = [
            SamplingParams(
                temperature=sampling.temperature,
                top_k=sampling.top_k,
                top_p=sampling.top_p,
                seed=request.seed,
                max_tokens=self.max_tokens,
                ignore_eos=True,  # stop at our ids, and at none of vLLM's choosing
                stop_token_ids=list(self.stop_ids),
                logprobs=0,  # the sampled token's alone
                detokenize=False,
            )
            for request in requests
        ]
        responses = []
        for result in self.llm.generate(prompts, parameters, use_tqdm=False):
            output = result.outputs[0]
            if output.finish_reason not in ("stop", "length"):
                raise RuntimeError(f"vLLM ended a request with: {output.finish_reason}.")
            steps = zip(output.token_ids, output.logprobs, strict=True)
            log_probs = torch.tensor([entry[token].logprob for token, entry in steps])
            ids = torch.tensor(output.token_ids)
            responses.append(Response(ids, log_probs, output.finish_reason == "length"))
        return responses

    def sleep(self) -> None:
        if self.can_sleep:
            self.llm.sleep(level=2)  # discards the weights too
            self.is_asleep = True


class BuiltinEngine(Engine):
    """Needs only transformers. It runs each prompt once for its group and drops finished rows."""

    def __init__(self, config: Config, model: ModelSource, is_packed: bool) -> None:
        super().__init__(config, model)
        self.decoder = SharedPromptDecoder if is_packed else PlainDecoder
        self.model = self.skeleton
        self.model.set_attn_implementation(attention.NAME if is_packed else "eager")

    def load(self, weights: Weights) -> None:
        self.model.load_state_dict(dict(weights), assign=True)
        self.model.to(distributed.device())

    def sleep(self) -> None:
        drop_weights(self.model)

    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        size = self.config.rollout.max_num_seqs
        waves = (requests[start : start + size] for start in range(0, len(requests), size))
        return [response for wave in waves for response in self._decode(wave, sampling)]

    @torch.inference_mode()
    def _decode(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        device, shape = distributed.device(), (len(requests), self.max_tokens)
        prompts = {request.group: request.prompt_ids for request in requests}
        groups = torch.tensor([request.group for request in requests])
        decoder = self.decoder(self.model, list(prompts.values()), groups - groups[0], shape[1])
        # Drawn up front from each sample's own seed, so that no sample depends on another.
        generators = [distributed.generator(request.seed) for request in requests]
        uniform = torch.stack([torch.rand(shape[1], generator=g) for g in generators]).to(device)

        ids = torch.zeros(shape, dtype=torch.int64, device=device)
        log_probs = torch.zeros(shape, device=device)
        lengths = torch.zeros(shape[0], dtype=torch.int64, device=device)
        stop_ids = torch.tensor(self.stop_ids, dtype=torch.int64, device=device)
        live = torch.arange(shape[0], device=device)
        logits = decoder.start()
        for t in range(self.max_tokens):
            tokens, log_probs[live, t] = sample_tokens(logits, sampling, uniform[live, t])
            ids[live, t] = tokens
            lengths[live] += 1
            stopped = torch.isin(tokens, stop_ids)
            if stopped.any():
                order = decoder.keep(~stopped)
                live, tokens = live[order], tokens[order]
            if len(live) == 0 or t + 1 == self.max_tokens:
                break
            logits = decoder.advance(tokens)

        ids, log_probs, unfinished = ids.cpu(), log_probs.cpu(), set(live.tolist())
        return [
            Response(ids[row, :length], log_probs[row, :length], row in unfinished)
            for row, length in enumerate(lengths.tolist())
        ]


def sample_tokens(logits: Tensor, sampling: Sampling, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its log-probability for each row, by inverting the cumulative distribution."""
    if sampling.temperature == 0:
        log_probs, tokens = logits.log_softmax(-1).max(-1)
        return tokens, log_probs
    logits = logits / sampling.temperature
    if 0 < sampling.top_k < logits.shape[-1]:
        logits.masked_fill_(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        is_beyond = ordered.cumsum(-1) - ordered >= sampling.top_p
        logits.masked_fill_(is_beyond.scatter(-1, order, is_beyond), -torch.inf)
    probs = logits.softmax(-1)
    cumulative = probs.cumsum(-1, dtype=torch.float64)
    tokens = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)
    return tokens[:, 0], probs.gather(-1, tokens)[:, 0].log()


def engine_name(config: Config, on_gpu: bool) -> str:
    if config.rollout.name == "auto":
        return "vllm" if vllm_setup.has_own_kernels(on_gpu) else "hf"
    return config.rollout.name


def check_engine(config: Config, on_gpu: bool) -> None:
    name = engine_name(config, on_gpu)
    if name == "vllm" and vllm_setup.version() is None:
        raise ConfigError(
            "rollout.name=vllm, but vLLM is not installed. Run `make setup`, or on a GPU "
            "`pip install '.[vllm]'`; or use rollout.name=hf."
        )
    if name == "vllm" and config.rollout.engine_kwargs.vllm:
        vllm_setup.check_arguments("rollout.engine_kwargs.vllm", config.rollout.engine_kwargs.vllm)
    if name == "hf" and config.rollout.tensor_model_parallel_size > 1:
        raise ConfigError("rollout.tensor_model_parallel_size above 1 needs rollout.name=vllm.")


def make_engine(config: Config, model: ModelSource, is_packed: bool) -> Engine:
    if engine_name(config, torch.cuda.is_available()) == "vllm":
        return VllmEngine(config, model)
    return BuiltinEngine(config, model, is_packed)
