"""rollout.server_urls: running vLLM or SGLang servers, which get token ids and give token ids.

New weights reach them through a folder. Each answer names the weights that sampled it, so a server
that has restarted, or that another run has written to, cannot pass unnoticed.
"""

from __future__ import annotations

import atexit
import http.client
import json
import shutil
import tempfile
import threading
import time
import urllib.error
import urllib.request
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig

from picoverl import distributed, files
from picoverl.engines.vllm_requests import Request, Sampling, parameters
from picoverl.errors import ConfigError, first_line
from picoverl.models.source import ModelSource
from picoverl.models.weight_files import Weights
from picoverl.settings import checks, schema
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config

KEY = "rollout.server_urls"
PAUSES = (1.0, 2.0, 4.0, 8.0)  # seconds before each further try
SECONDS_TO_ANSWER = 120  # a question about the server itself
# Of a config: what changes the logits and may not show in the weights' shapes.
TELLING_FIELDS = """model_type vocab_size hidden_size intermediate_size num_hidden_layers head_dim
    num_attention_heads num_key_value_heads rope_parameters rms_norm_eps sliding_window hidden_act
    num_experts_per_tok tie_word_embeddings"""

Result = tuple[Tensor, Tensor, bool]  # ids, log-probabilities, and whether it was cut off
_FAILURES = (OSError, ValueError, LookupError, TypeError, http.client.HTTPException)


class Server:
    def __init__(self, url: str, timeout: float) -> None:
        self.url, self.timeout = url.rstrip("/"), timeout

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """A GET, or with a body a POST."""
        content = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(
            self.url + path, content, {"Content-Type": "application/json"}
        )
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # it is next door
        try:
            with opener.open(request, timeout=self.timeout) as reply:
                return json.loads(reply.read() or "null")
        except urllib.error.HTTPError as error:
            kind = FileNotFoundError if error.code == 404 else OSError
            raise kind(f"{path} answered {error.code}: {error.read(300)!r}") from None

    def describe(self) -> tuple[str, int | None]:
        """The path of its model, and the most tokens that it takes."""
        raise NotImplementedError

    def load(self, folder: Path, version: str) -> None:
        """New weights, and an empty cache."""
        raise NotImplementedError

    def generate(
        self, request: Request, sampling: Sampling, stop_ids: Collection[int]
    ) -> tuple[list[int], list[float], str, set[str]]:
        """Ids, log-probabilities, why it ended, and the versions of the weights."""
        raise NotImplementedError


class VllmServer(Server):
    def describe(self) -> tuple[str, int | None]:
        model = self.ask("/server_info?config_format=json")["vllm_config"]["model_config"]
        if model["logprobs_mode"] != "processed_logprobs":
            raise ValueError("it was started without --logprobs-mode processed_logprobs")
        return model["model"], model["max_model_len"]

    def load(self, folder: Path, version: str) -> None:
        self.ask(
            "/pause?mode=abort&clear_cache=false", {}
        )  # what a failed run may have left running
        self.ask("/resume", {})
        weights = {"weights_path": str(folder)}
        self.ask("/collective_rpc", {"method": "reload_weights", "kwargs": weights})
        self.reset_cache()
        self.ask("/update_weight_version", {"new_version": version})

    def reset_cache(self) -> None:
        if not self.ask("/reset_prefix_cache", {})["success"]:
            raise OSError("it kept its prefix cache")

    def generate(
        self, request: Request, sampling: Sampling, stop_ids: Collection[int]
    ) -> tuple[list[int], list[float], str, set[str]]:
        own = parameters(request, sampling, stop_ids)
        own |= {"detokenize": False, "repetition_penalty": 1.0, "min_p": 0.0}
        body = {"token_ids": request.prompt_ids.tolist(), "sampling_params": own}
        (choice,) = self.ask("/inference/v1/generate", body)["choices"]
        log_probs = [each["logprob"] for each in choice["logprobs"]["content"]]
        versions = {span["version"] for span in choice["weight_versions"] or [{"version": ""}]}
        return choice["token_ids"], log_probs, choice["finish_reason"], versions


class SglangServer(Server):
    def describe(self) -> tuple[str, int | None]:
        with suppress(FileNotFoundError):  # a router, say
            return self.ask("/model_info")["model_path"], None
        return "", None

    def load(self, folder: Path, version: str) -> None:
        body = {"model_path": str(folder), "weight_version": version}
        body |= {"flush_cache": True, "abort_all_requests": True}  # type: ignore[dict-item]
        if not (answer := self.ask("/update_weights_from_disk", body))["success"]:
            raise OSError(answer["message"])

    def generate(
        self, request: Request, sampling: Sampling, stop_ids: Collection[int]
    ) -> tuple[list[int], list[float], str, set[str]]:
        own = {
            "temperature": sampling.temperature,
            "top_k": sampling.top_k if sampling.top_k > 0 else -1,
            "top_p": sampling.top_p,
            "max_new_tokens": request.max_tokens,
            "sampling_seed": request.seed % 2**31,
            "stop_token_ids": list(stop_ids),
            "ignore_eos": not stop_ids,  # there, it ignores stop_token_ids too
        }
        body = {"input_ids": request.prompt_ids.tolist(), "sampling_params": own}
        about = self.ask("/generate", body | {"return_logprob": True})["meta_info"]
        log_probs, ids = ([each[i] for each in about["output_token_logprobs"]] for i in (0, 1))
        versions = {about["weight_version"]} if "weight_version" in about else set()
        return ids, log_probs, about["finish_reason"]["type"], versions


KINDS = {"vllm": VllmServer, "sglang": SglangServer}


def _servers(config: Config, timeout: float) -> list[Server]:
    values = schema.values(config)
    kind = KINDS.get(values["rollout.name"], VllmServer)
    return [kind(url, timeout) for url in values[KEY]]


def problems(config: Config) -> Iterator[str]:
    values, name = schema.values(config), vars(config.rollout)["name"]
    if not values[KEY]:
        yield f"rollout.name={name} needs running servers. List them in {KEY}, or use vllm or hf."
    if name not in (*KINDS, "auto"):
        yield f"{KEY} needs rollout.name=vllm or sglang, to say which kind they are."
    elif config.rollout.tensor_model_parallel_size > 1:
        yield "rollout.tensor_model_parallel_size is for each server to choose. Set it to 1."
    length = config.data.max_prompt_length + config.data.max_response_length
    for server in _servers(config, SECONDS_TO_ANSWER) if name in (*KINDS, "auto") else ():
        if not checks.is_url(server.url):
            yield f"{KEY}: {server.url!r} is no URL. Write one such as http://localhost:8000."
            continue
        try:
            if (most := server.describe()[1] or length) < length:
                yield f"{KEY}: {server.url} takes {most} tokens, and a sample may have {length}."
        except _FAILURES as error:
            yield (
                f"{KEY}: {server.url} cannot be used: {first_line(error)}. Start it as "
                "docs/servers.md shows."
            )


class Servers:
    """All ranks make one, and call `load` together. Each sends its own samples' requests."""

    def __init__(self, config: Config, model: ModelSource, dtype: torch.dtype) -> None:
        self.servers, self.model = _servers(config, config.trainer.nccl_timeout), model
        self.dtype, self.version, self.lock = dtype, "", threading.Lock()
        self.threads = ThreadPool(config.rollout.max_num_seqs)
        self.running: dict[tuple[int, int], AsyncResult[Result]] = {}
        self.open_requests, self.turn = Counter[Server](), distributed.rank()
        self.parent = Path(config.trainer.default_local_dir or tempfile.gettempdir()).expanduser()
        self.folder: Path | None = None
        distributed.on_first_rank(lambda: list(map(self._check_model, self.servers)))

    def _check_model(self, server: Server) -> None:
        """By its config, if this machine can read that. Else wrong shapes or the gap will tell."""
        theirs, ours = None, self.model.text_config
        with suppress(*_FAILURES):
            path = server.describe()[0]
            options = {"local_files_only": True, "trust_remote_code": False}
            theirs = AutoConfig.from_pretrained(path, **options).get_text_config()
        for name in TELLING_FIELDS.split() if theirs else ():
            if (value := getattr(theirs, name, None)) != getattr(ours, name, None):
                raise ConfigError(
                    f"{KEY}: {server.url} serves another model, {path}, whose {name} is {value}. "
                    f"Start it with {self.model.path}."
                )

    def load(self, weights: Weights) -> None:
        self.running.clear()
        if distributed.rank() == 0:
            self._write(weights)
        for _ in weights:  # the others help to gather them
            pass
        self.version = distributed.on_first_rank(self._send)

    def _write(self, weights: Weights) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
        self.folder = self.parent.resolve() / f".weights-{uuid.uuid4().hex}"
        atexit.register(shutil.rmtree, self.folder, ignore_errors=True)
        with files.writing(self.folder):
            self.model.save(self.folder, weights, self.dtype)

    def _send(self) -> str:
        def send(server: Server) -> None:
            assert self.folder
            self._retried(lambda _: server.load(self.folder, self.folder.name), [server])

        assert self.folder
        self.threads.map(send, self.servers)
        shutil.rmtree(self.folder)
        return self.folder.name

    def complete(
        self, requests: Sequence[Request], sampling: Sampling, stop_ids: Collection[int], wait: bool
    ) -> list[Result | None]:
        """Unless told to `wait`, it soon comes back, with None for those that are still running."""
        seen, keys = Counter[int](), []
        for request in requests:
            seen[request.seed] += 1
            keys.append(key := (request.seed, seen[request.seed]))
            if key not in self.running:
                arguments = [request, sampling, stop_ids]
                self.running[key] = self.threads.apply_async(self._generate, arguments)
        while True:
            done = [call for call in self.running.values() if call.ready()]
            if len(done) == len(self.running) or not all(call.successful() for call in done):
                break
            time.sleep(0.01)
            if not wait:
                break
        return [self.running.pop(key).get() if self.running[key].ready() else None for key in keys]

    def _generate(self, request: Request, sampling: Sampling, stop_ids: Collection[int]) -> Result:
        def attempt(server: Server) -> Result:
            ids, log_probs, reason, versions = server.generate(request, sampling, stop_ids)
            if reason not in ("stop", "length") or not 0 < len(ids) == len(log_probs):
                raise ValueError(f"it ended a request with {reason!r}, after {len(ids)} tokens")
            if versions - {self.version}:
                raise RuntimeError(
                    f"{KEY}: {server.url} sampled from other weights than this step's. It has "
                    "restarted, or another run uses it."
                )
            return torch.tensor(ids), torch.tensor(log_probs), reason == "length"

        result: Result = self._retried(attempt, self.servers)
        return result

    def _retried(self, attempt: Any, servers: list[Server]) -> Any:
        """On the least busy server that has failed it least often."""
        failures = Counter[Server]()
        for pause in (0.0, *PAUSES):
            time.sleep(pause)
            with self.lock:
                self.turn += 1
                in_turn = servers[self.turn % len(servers) :] + servers
                server = min(in_turn, key=lambda each: (failures[each], self.open_requests[each]))
                self.open_requests[server] += 1
            try:
                return attempt(server)
            except _FAILURES as error:
                failures[server] += 1
                cause = first_line(error)
            finally:
                with self.lock:
                    self.open_requests[server] -= 1
        raise RuntimeError(f"{KEY}: {server.url} failed, also on {len(PAUSES)} more tries: {cause}")
