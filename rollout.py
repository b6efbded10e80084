"""Prompts to responses, on vLLM or on the built-in engine.

The only way to generate is `Engine.generate`, and it always loads the trainer's weights first,
so an engine cannot be stale. Each sample has its own seed and is generated on one engine, so
the samples do not depend on the number of ranks. A single turn is the shortest case of the turn
loop in `Engine._converse`. Shapes are named in data.py.
"""

import importlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from config import Config
from data import Batch, Prompt
from picoverl import _compat, distributed, interrupt
from picoverl.engines import fusing, gathering, token_loop, vllm_setup
from picoverl.engines.decoding import PlainDecoder, RoutedDecoder, SharedPromptDecoder, wave_size
from picoverl.engines.prefix_cache import PrefixCache
from picoverl.engines.slices import Slices
from picoverl.engines.stop_strings import StopStrings
from picoverl.engines.vllm_model import VllmModel
from picoverl.engines.vllm_requests import VllmRequests
from picoverl.errors import ConfigError
from picoverl.forward import attention
from picoverl.forward.packing import prompt_key
from picoverl.metrics.timing import timed
from picoverl.models.source import ModelSource, drop_weights
from picoverl.models.weight_files import Weights, exactly_those_of
from picoverl.multi_turn.answers import Answers
from picoverl.multi_turn.interaction import Dialogue, Interaction
from picoverl.settings import verl


@dataclass(frozen=True)
class Sampling:
    """All that decides how tokens are drawn. Temperature 0 is greedy."""

    n: int = 1
    temperature: float = 0.0
    top_k: int = -1
    top_p: float = 1.0


class Request(NamedTuple):
    prompt_ids: Tensor  # with all earlier turns
    max_tokens: int
    seed: int


class Response(NamedTuple):
    ids: Tensor  # with the stop token, if one was sampled
    log_probs: Tensor  # under the distribution that they were drawn from
    truncated: bool


class Conversation:
    """One sample, as token ids. What the model sampled is never decoded and encoded again."""

    def __init__(self, dialogue: Dialogue, seed: int, max_tokens: int) -> None:
        self.dialogue, self.seed = dialogue, seed
        self.room = max_tokens
        self.allowance = math.inf  # of tokens to sample for now, under an asynchronous schedule
        self.turns = self.begun = 0  # whole turns, and the tokens of one that is under way
        self.truncated = False
        # After the prompt: the model's turns, with an observation between each two.
        self.ids: list[Tensor] = []
        self.log_probs: list[Tensor] = []

    @classmethod
    def of(cls, prompt: Prompt, seed: int, slot: int, index: int, config: Config) -> Self:
        """Sample number `index` of the prompt in that `slot` of a batch."""
        dialogue = Dialogue(prompt, distributed.derive_seed(seed, slot))
        own_seed = distributed.derive_seed(seed, slot, index)
        return cls(dialogue, own_seed, config.data.max_response_length)

    def request(self, max_turn_length: int | None) -> Request:
        so_far = torch.cat([self.dialogue.prompt.ids, *self.ids])
        place = (self.turns, self.begun) if self.begun else (self.turns,)
        seed = distributed.derive_seed(self.seed, *place) if self.ids else self.seed
        self.limit = min(self.room, max_turn_length - self.begun if max_turn_length else self.room)
        return Request(so_far, int(min(self.limit, self.allowance)), seed)

    def add_response(self, response: Response) -> None:
        self._append(response.ids, response.log_probs)
        for pieces in (self.ids, self.log_probs) if self.begun else ():
            pieces[-2:] = [torch.cat(pieces[-2:])]
        self.allowance -= len(response.ids)
        is_paused = response.truncated and not self.allowance and len(response.ids) < self.limit
        self.begun = len(self.ids[-1]) if is_paused else 0
        self.turns += not is_paused
        self.truncated = response.truncated

    def add_observation(self, observation: list[int] | None) -> bool:
        """Returns whether there is another turn."""
        if observation is None:
            # To an environment, a turn of max_turn_length is a whole move.
            self.truncated &= self.room == 0 or self.dialogue.environment is None
            return False
        self.truncated = len(observation) >= self.room  # a sample always ends on a sampled token
        if not self.truncated:
            ids = torch.tensor(observation, dtype=torch.int64)
            self._append(ids, torch.zeros(len(ids)))
        return not self.truncated

    def _append(self, ids: Tensor, log_probs: Tensor) -> None:
        self.ids.append(ids)
        self.log_probs.append(log_probs)
        self.room -= len(ids)


class Engine(ABC):
    """To add an engine, write `load`, `complete` and `sleep`, and put it in `ENGINES`."""

    def __init__(self, config: Config, model: ModelSource, interaction: Interaction | None) -> None:
        self.config = config
        self.interaction = interaction  # tools or an environment, to answer the model
        self.dtype = distributed.dtype_of(config.rollout.dtype)
        self.meta_model = model.meta_model(self.dtype)
        self.stop_ids = [] if config.rollout.ignore_eos else model.stop_ids
        self.stop_strings = StopStrings(config.rollout.stop, model.tokenizer)
        self.ranks = config.rollout.tensor_model_parallel_size
        self.mesh = distributed.Mesh(tp=self.ranks)
        if self.ranks > 1:
            self.mesh.group("tp")  # now, as a group without samples would not ask later

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        """What speaks against these settings, before anything is loaded."""
        yield from ()

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Wake up with these weights, and remember nothing that was computed with older ones."""

    @abstractmethod
    def complete(self, requests: list[Request], sampling: Sampling) -> Sequence[Response | None]:
        """A response to each request. One that gets None is still running, and is sent again."""

    @abstractmethod
    def sleep(self) -> None:
        """Hand the device's memory back to the trainer."""

    @timed("gen")
    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, seed: int, weights: Weights
    ) -> Batch:
        """`sampling.n` samples for each prompt. Every rank returns the whole batch."""
        n, own = sampling.n, {}
        for row in distributed.share(len(prompts) * n, self.ranks):
            own[row] = Conversation.of(prompts[row // n], seed, *divmod(row, n), self.config)
        with self.awake(weights):
            self.advance(list(own.values()), sampling)
        # The ranks of a tensor-parallel engine hold the same responses, so one reports them.
        return as_batch(prompts, n, own if self.mesh.rank("tp") == 0 else {}, self.config)

    @contextmanager
    def awake(self, weights: Weights) -> Iterator[None]:
        self.load(exactly_those_of(self.meta_model, weights))
        yield
        self.sleep()

    def advance(self, conversations: list[Conversation], sampling: Sampling) -> None:
        """Each to its end, or to that of its allowance. All ranks call it together."""
        with interrupt.abandonable(self.ranks == 1):
            self._converse(conversations, sampling)

    def _converse(self, live: list[Conversation], sampling: Sampling) -> None:
        """The turn loop. Each conversation goes on as soon as it has been answered."""
        max_turn_length = self.config.rollout.multi_turn.max_turn_length if self.interaction else 0
        answers = Answers(self.interaction, self.mesh, live)
        while live or answers.awaited:
            requests = [each.request(max_turn_length) for each in live]
            pairs = list(zip(live, self.complete(requests, sampling) if live else [], strict=True))
            for conversation, response in ((each, x) for each, x in pairs if x):
                conversation.add_response(self.stop_strings.cut(response, conversation))
                if not conversation.begun:
                    answers.ask(conversation)
            live = [each for each, response in pairs if response is None]
            answered = answers.ready(wait=not live)
            live += [each for each, ids in answered if each.add_observation(ids) and each.allowance]


def as_batch(prompts: Sequence[Prompt], n: int, own: dict[int, Conversation], cfg: Config) -> Batch:
    """Of `n` samples a prompt, given this rank's by row."""
    prompts = [prompt for prompt in prompts for _ in range(n)]
    fields = gathering.batch_fields(prompts, own, cfg.rollout.multi_turn.enable)
    return Batch(group=torch.arange(len(prompts)) // n, **fields)


class VllmEngine(Engine):
    """vLLM inside each rank. On a GPU it sleeps while the trainer works."""

    def __init__(self, config: Config, model: ModelSource, interaction: Interaction | None) -> None:
        super().__init__(config, model, interaction)
        self.can_sleep = torch.cuda.is_available()
        self.model = VllmModel(model)
        self.llm = self.model.start(config, self.dtype, seed=self.mesh.rank("dp"))
        group = self.mesh.group("tp") if self.ranks > 1 else None
        self.requests = VllmRequests(self.llm, self.stop_strings, group)
        self.is_asleep = False
        self.sleep()

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        return vllm_setup.problems(config.rollout.engine_kwargs.vllm)

    def load(self, weights: Weights) -> None:
        weights = self.model.weights(weights, self.llm)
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

    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response | None]:
        results = self.requests.complete(requests, sampling, self.stop_ids, not self.interaction)
        return [each and Response(*each) for each in results]

    def sleep(self) -> None:
        if self.can_sleep:
            self.llm.sleep(level=2)  # discards the weights too
            self.is_asleep = True


class ServerEngine(Engine):
    """The running servers in rollout.server_urls."""

    module = staticmethod(lambda: importlib.import_module("picoverl.engines.servers"))

    def __init__(self, config: Config, model: ModelSource, interaction: Interaction | None) -> None:
        super().__init__(config, model, interaction)
        self.servers = self.module().Servers(config, model, self.dtype)

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        yield from cls.module().problems(config)

    def load(self, weights: Weights) -> None:
        self.servers.load(weights)

    def complete(self, requests: list[Request], sampling: Sampling) -> list[Response | None]:
        results = self.servers.complete(requests, sampling, self.stop_ids, not self.interaction)
        return [each and Response(*each) for each in results]

    def sleep(self) -> None:
        """They have devices of their own."""


class BuiltinEngine(Engine):
    """Needs only transformers. It runs each prompt once for its group and drops finished rows."""

    def __init__(
        self, config: Config, model: ModelSource, interaction: Interaction | None, is_packed: bool
    ) -> None:
        super().__init__(config, model, interaction)
        reports = config.rollout.enable_rollout_routing_replay
        self.decoder: Any = RoutedDecoder if reports else SharedPromptDecoder
        self.decoder = self.decoder if is_packed else PlainDecoder
        self.prefixes: PrefixCache | None = None
        self.model, self.slices = self.meta_model, Slices()
        length = config.data.max_prompt_length + config.data.max_response_length
        self.bytes_a_row = length * model.cache_numbers_per_token * self.dtype.itemsize
        self.wave_size = config.rollout.max_num_seqs
        attention.choose(self.model, attention.NAME if is_packed else "eager")

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        if config.rollout.tensor_model_parallel_size > 1:
            yield "rollout.tensor_model_parallel_size above 1 needs rollout.name=vllm."

    def load(self, weights: Weights) -> None:
        may_go_on = self.interaction or self.config.trainer.v1.trainer_mode != "sync"
        self.prefixes = PrefixCache() if may_go_on else None  # no token is computed twice
        self.model.load_state_dict(dict(weights), assign=True)
        self.model.to(distributed.device())
        fusing.prepare(self.model)
        self.wave_size = wave_size(self.bytes_a_row, self.config.rollout.max_num_seqs)

    def sleep(self) -> None:
        self.prefixes, self.slices = None, Slices()
        drop_weights(self.model)
        fusing.prepare(self.model)  # there are none now, so this drops the copies

    def _converse(self, live: list[Conversation], sampling: Sampling) -> None:
        """Conversations go in waves, since each keeps its keys and values until it ends."""
        if self.prefixes is None:
            return super()._converse(live, sampling)
        for start in range(0, len(live), size := self.wave_size):
            wave = live[start : start + size]
            self.prefixes.keep_for(each.request(None).prompt_ids for each in wave)
            super()._converse(wave, sampling)

    def complete(self, requests: list[Request], sampling: Sampling) -> Sequence[Response | None]:
        if self.interaction:
            return self.slices.complete(requests, lambda some: self._complete(some, sampling))
        return self._complete(requests, sampling)

    def _complete(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        # Equal prompts become neighbours, so that the decoder can share them.
        rows = sorted(range(len(requests)), key=lambda row: prompt_key(requests[row].prompt_ids))
        size, responses = self.wave_size, dict[int, Response]()
        for chunk in (rows[start : start + size] for start in range(0, len(rows), size)):
            decoded = self._decode([requests[row] for row in chunk], sampling)
            responses.update(zip(chunk, decoded, strict=True))
        return [responses[row] for row in range(len(requests))]

    def _decode(self, requests: list[Request], sampling: Sampling) -> list[Response]:
        results = token_loop.decode(
            lambda *prompts: self.decoder(self.model, *prompts, self.prefixes),
            requests,
            [self.slices.generator(request.seed) for request in requests],
            lambda logits, uniform: sample_tokens(logits, sampling, uniform),
            self.stop_ids,
            self.stop_strings,
        )
        return [Response(*each) for each in results]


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


ENGINES: dict[str, type[Engine]] = {"vllm": VllmEngine, "hf": BuiltinEngine}
ENGINES = {"servers": ServerEngine, "sglang": ServerEngine} | ENGINES


def engine_name(config: Config, on_gpu: bool) -> str:
    if config.rollout.server_urls:
        return "servers"
    if config.rollout.name == "auto":
        return "vllm" if vllm_setup.has_own_kernels(on_gpu) else "hf"
    return config.rollout.name


def check_engine(config: Config, on_gpu: bool) -> None:
    name = engine_name(config, on_gpu)
    if name not in ENGINES:
        raise ConfigError(verl.unknown_choice("rollout.name", name, ENGINES))
    if problems := list(ENGINES[name].problems(config)):
        raise ConfigError(*problems)


def make_engine(
    config: Config, model: ModelSource, is_packed: bool, interaction: Interaction | None
) -> Engine:
    engine = ENGINES[engine_name(config, torch.cuda.is_available())]
    if issubclass(engine, BuiltinEngine):  # it runs the trainer's kind of forward pass
        return engine(config, model, interaction, is_packed)
    return engine(config, model, interaction)


_compat.add_old_names("rollout", globals())  # for code that was written against a release
