"""Samples on the running vLLM or SGLang servers in rollout.server_urls. Token ids go both ways.

New weights reach the servers through a folder. Each reply names the version of the weights that
sampled it, so a server that has restarted, or that another run has written to, is noticed.
"""

import atexit
import itertools
import shutil
import tempfile
import threading
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from transformers import AutoConfig

from config import Config
from picoverl import distributed, files
from picoverl.errors import ConfigError, first_line
from picoverl.http_client import is_url, request_json
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights
from picoverl.runner.calls import attempts
from picoverl.runner.threads import Executor
from rollout import Request, Response, Sampling, StreamingEngine, vllm_sampling_options

if TYPE_CHECKING:
    from picoverl.extensions.multi_turn.interaction import Interaction

T = TypeVar("T")

KEY = "rollout.server_urls"
MAX_RETRIES = 4
SECONDS_TO_DESCRIBE = 120  # the time limit for the check at the start
SECONDS_PER_POLL = 0.01
# These fields of a model's config change its logits, and not all of them show in a tensor's shape.
COMPARED_FIELDS = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "head_dim",
    "num_attention_heads",
    "num_key_value_heads",
    "rope_parameters",
    "rms_norm_eps",
    "sliding_window",
    "hidden_act",
    "num_experts_per_tok",
    "tie_word_embeddings",
)
# A request that fails raises OSError. A reply of the wrong form raises one of the others.
_FAILURES = (OSError, ValueError, LookupError, TypeError)


# The servers' APIs


class Description(NamedTuple):
    model_path: str  # "" if the server does not say
    max_tokens: int | None  # of a prompt and its response together


class Reply(NamedTuple):
    ids: list[int]
    log_probs: list[float]
    finish_reason: str
    versions: set[str]  # of the weights that sampled it; empty if the server does not say


class Server(ABC):
    def __init__(self, url: str, timeout: float) -> None:
        self.url = url.rstrip("/")
        self.timeout = timeout

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """POST `body`, or GET if there is none. Servers are on a local network, so use no proxy."""
        return request_json(self.url + path, body, self.timeout, use_proxy=False)

    @abstractmethod
    def describe(self) -> Description:
        """Ask which model it serves."""

    @abstractmethod
    def load(self, folder: Path, version: str) -> None:
        """Make it load the weights in this folder, and empty its prefix cache."""

    @abstractmethod
    def generate(self, request: Request, sampling: Sampling, stop_ids: list[int]) -> Reply:
        """Draw one sample."""


class VllmServer(Server):
    def describe(self) -> Description:
        model = self.ask("/server_info?config_format=json")["vllm_config"]["model_config"]
        if model["logprobs_mode"] != "processed_logprobs":
            raise ValueError("it was started without --logprobs-mode processed_logprobs")
        return Description(model["model"], model["max_model_len"])

    def load(self, folder: Path, version: str) -> None:
        self.ask("/pause?mode=abort&clear_cache=false", {})  # a failed run may have left requests
        self.ask("/resume", {})
        arguments = {"weights_path": str(folder)}
        self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": arguments})
        if not self.ask("/reset_prefix_cache", {})["success"]:
            raise OSError("it kept its prefix cache")
        self.ask("/update_weight_version", {"new_version": version})

    def generate(self, request: Request, sampling: Sampling, stop_ids: list[int]) -> Reply:
        options = vllm_sampling_options(request, sampling, stop_ids)
        options |= {"repetition_penalty": 1.0, "min_p": 0.0}  # a server may have other defaults
        body = {"token_ids": request.prompt_ids.tolist(), "sampling_params": options}
        (choice,) = self.ask("/inference/v1/generate", body)["choices"]
        log_probs = [token["logprob"] for token in choice["logprobs"]["content"]]
        versions = {span["version"] for span in choice["weight_versions"] or []}
        # vLLM always names a version once it has been given one, so having none is a mismatch.
        return Reply(choice["token_ids"], log_probs, choice["finish_reason"], versions or {""})


class SglangServer(Server):
    def describe(self) -> Description:
        try:
            return Description(self.ask("/model_info")["model_path"], None)
        except FileNotFoundError:  # a router may lack that route
            return Description("", None)

    def load(self, folder: Path, version: str) -> None:
        body = {
            "model_path": str(folder),
            "weight_version": version,
            "flush_cache": True,
            "abort_all_requests": True,
        }
        reply = self.ask("/update_weights_from_disk", body)
        if not reply["success"]:
            raise OSError(reply["message"])

    def generate(self, request: Request, sampling: Sampling, stop_ids: list[int]) -> Reply:
        options = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k if sampling.top_k > 0 else -1,
            "top_p": sampling.top_p,
            "max_new_tokens": request.max_tokens,
            "sampling_seed": request.seed % 2**31,
            "stop_token_ids": stop_ids,
            "ignore_eos": not stop_ids,  # in SGLang, this turns stop_token_ids off too
        }
        body = {
            "input_ids": request.prompt_ids.tolist(),
            "sampling_params": options,
            "return_logprob": True,
        }
        info = self.ask("/generate", body)["meta_info"]
        reply = Reply([], [], info["finish_reason"]["type"], set())
        for log_prob, token, *_ in info["output_token_logprobs"]:
            reply.ids.append(token)
            reply.log_probs.append(log_prob)
        if "weight_version" in info:
            reply.versions.add(info["weight_version"])
        return reply


KINDS: dict[str, type[Server]] = {"vllm": VllmServer, "sglang": SglangServer, "auto": VllmServer}


def servers_of(config: Config, timeout: float) -> list[Server]:
    kind = KINDS[config.rollout.name]
    return [kind(url, timeout) for url in config.rollout.server_urls]


# The engine


class ServerEngine(StreamingEngine):
    """Rank 0 sends the weights to every server. Each rank sends its own samples' requests."""

    def __init__(
        self, config: Config, model: ModelSource, interaction: "Interaction | None"
    ) -> None:
        super().__init__(config, model, interaction)
        self.model = model
        self.servers = servers_of(config, config.trainer.nccl_timeout)
        self.version = ""  # of the weights that the servers must hold
        self.threads = Executor(config.rollout.max_num_seqs)  # one for each open request
        self.running: dict[str, futures.Future[Response]] = {}  # by request id
        self.request_numbers = itertools.count()

        self.lock = threading.Lock()  # guards the next two, which balance the load
        self.open_requests: Counter[Server] = Counter()
        self.turn = distributed.rank()
        distributed.on_first_rank(self._check_models)

    def _check_models(self) -> None:
        """Compare each server's model config with ours, if this machine can read it.

        If it cannot, another model still fails to load the weights, or fails the log-prob check.
        """
        for server in self.servers:
            served = None
            with suppress(*_FAILURES):
                path = server.describe().model_path
                options = {"local_files_only": True, "trust_remote_code": False}
                served = AutoConfig.from_pretrained(path, **options).get_text_config()
            if served is None:
                continue
            for name in COMPARED_FIELDS:
                value = getattr(served, name, None)
                if value != getattr(self.model.text_config, name, None):
                    raise ConfigError(
                        f"{KEY}: {server.url} serves another model, {path}, whose {name} is "
                        f"{value}. Start it with {self.model.path}."
                    )

    def load(self, weights: Weights) -> None:
        """Write the weights to a hidden folder, and have each server read them."""
        parent = Path(self.config.trainer.default_local_dir or tempfile.gettempdir())
        folder = parent.expanduser().resolve() / f".weights-{uuid.uuid4().hex}"
        if distributed.rank() == 0:
            atexit.register(shutil.rmtree, folder, ignore_errors=True)  # in case a server fails
            with files.writing(folder):
                self.model.save(folder, weights, self.dtype)
        for _ in weights:  # the other ranks must take part in gathering each tensor
            pass
        self.version = distributed.on_first_rank(lambda: self._send(folder))

    def _send(self, folder: Path) -> str:
        """Have all servers load a folder, and delete it. Return its name, which is the version."""

        def load_on(server: Server) -> None:
            server.load(folder, folder.name)

        loads = []
        for server in self.servers:
            loads.append(self.threads.submit(self._with_retries, load_on, [server]))
        futures.wait(loads)
        shutil.rmtree(folder)
        for load in loads:
            load.result()  # this raises if it has failed
        return folder.name

    def sleep(self) -> None:
        """Drop the requests that are left, and their threads. The servers keep their devices."""
        self.running.clear()
        self.threads.close()
        self.threads = Executor(self.config.rollout.max_num_seqs)

    @contextmanager
    def awake(self, weights: Weights) -> Iterator[None]:
        try:
            with super().awake(weights):
                yield
        except BaseException:  # after an error or a signal, send no more of the queued requests
            self.sleep()
            raise

    def submit(self, request: Request, sampling: Sampling) -> str:
        request_id = str(next(self.request_numbers))
        self.running[request_id] = self.threads.submit(self._generate, request, sampling)
        return request_id

    def poll(self) -> dict[str, Response]:
        done, _ = futures.wait(self.running.values(), SECONDS_PER_POLL, futures.FIRST_EXCEPTION)
        finished = {}
        for request_id, future in list(self.running.items()):
            if future in done:
                finished[request_id] = self.running.pop(request_id).result()
        return finished

    def _generate(self, request: Request, sampling: Sampling) -> Response:
        def generate_on(server: Server) -> Response:
            ids, log_probs, reason, versions = server.generate(request, sampling, self.stop_ids)
            if reason not in ("stop", "length") or not ids or len(ids) != len(log_probs):
                raise ValueError(f"it ended a request with {reason!r}, after {len(ids)} tokens")
            if versions - {self.version}:  # this is not retried
                raise RuntimeError(
                    f"{KEY}: {server.url} sampled from other weights than this step's. It has "
                    "restarted, or another run uses it."
                )
            return Response(torch.tensor(ids), torch.tensor(log_probs), reason == "length")

        return self._with_retries(generate_on, self.servers)

    def _with_retries(self, call: Callable[[Server], T], servers: list[Server]) -> T:
        """Make a call on one of these servers. If it fails, try again, the other servers first."""
        failures: Counter[Server] = Counter()
        for _ in attempts(MAX_RETRIES):
            with self._least_busy(servers, failures) as server:
                try:
                    return call(server)
                except _FAILURES as error:
                    failures[server] += 1
                    cause = first_line(error)
        raise RuntimeError(f"{KEY}: {server.url} failed, also on {MAX_RETRIES} more tries: {cause}")

    @contextmanager
    def _least_busy(self, servers: list[Server], failures: Counter[Server]) -> Iterator[Server]:
        """Choose by the fewest failures, then by the fewest open requests, and then in turn."""
        with self.lock:
            self.turn += 1
            first = self.turn % len(servers)
            in_turn = servers[first:] + servers[:first]
            chosen = min(in_turn, key=lambda server: (failures[server], self.open_requests[server]))
            self.open_requests[chosen] += 1
        try:
            yield chosen
        finally:
            with self.lock:
                self.open_requests[chosen] -= 1

    @classmethod
    def problems(cls, config: Config) -> Iterator[str]:
        """Check the settings, and that each server answers and takes long enough samples."""
        cfg = config.rollout
        if not cfg.server_urls:
            yield (
                f"rollout.name={cfg.name} needs running servers. List them in {KEY}, "
                "or use vllm or hf."
            )
        if cfg.name not in KINDS:
            yield f"{KEY} needs rollout.name=vllm or sglang, to say which kind they are."
            return
        if cfg.tensor_model_parallel_size > 1:
            yield "rollout.tensor_model_parallel_size is for each server to choose. Set it to 1."

        length = config.data.max_prompt_length + config.data.max_response_length
        for server in servers_of(config, SECONDS_TO_DESCRIBE):
            url = server.url
            if not is_url(url):
                yield f"{KEY}: {url!r} is no URL. Write one such as http://localhost:8000."
                continue
            try:
                max_tokens = server.describe().max_tokens
            except _FAILURES as error:
                cause = first_line(error)
                yield f"{KEY}: {url} cannot be used: {cause}. Start it as docs/servers.md shows."
                continue
            if max_tokens and max_tokens < length:
                yield f"{KEY}: {url} takes {max_tokens} tokens, and a sample may have {length}."
