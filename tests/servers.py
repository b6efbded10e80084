"""HTTP services on loopback, for judges, sandboxes and engines to call."""

import contextlib
import copy
import http.server
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import harness
import listening
import peft
import psutil
import torch
from replay import load
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from picoverl.http_client import request_json


@contextlib.contextmanager
def serving(answer):
    """`answer(path, body)` gives a status, and a value to send as JSON or else bytes."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, value = answer(self.path, json.loads(body) if body else None)
            with contextlib.suppress(ConnectionError):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(value if isinstance(value, bytes) else json.dumps(value).encode())

        do_GET = do_POST

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server, mock.patch.dict(os.environ, no_proxy="*"):
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def sandbox_fusion(path, body):
    """Answers as the service's /run_code does. The programs are the tests' own."""
    assert path == "/run_code" and body["language"] == "python"
    if "forever" in body["code"]:
        run = {"status": "TimeLimitExceeded", "return_code": None, "stdout": "", "stderr": ""}
    else:
        command = [sys.executable, "-IS", "-c", body["code"]]
        done = subprocess.run(command, input=body["stdin"] or "", capture_output=True, text=True)
        run = {"status": "Finished", "return_code": done.returncode}
        run |= {"stdout": done.stdout, "stderr": done.stderr}
    status = "Success" if run["return_code"] == 0 else "Failed"
    return 200, {"status": status, "message": "", "compile_result": None, "run_result": run}


class Sglang:
    """Follows SGLang 0.5.12's source, with --enable-deterministic-inference.

    `fault(path)` may answer in its place.
    """

    lock = threading.Lock()  # transformers cannot load two models at once

    def __init__(self, path, fault=lambda _: None, max_lora_rank=None, context_length=2048):
        self.context_length = context_length
        self.max_lora_rank, self.bytes_read = max_lora_rank, []
        self.first_path, self.fault, self.requests = str(path), fault, 0
        self.restart()

    def restart(self):
        self.path, self.version = self.first_path, "default"
        self.model, self.adapted = load(AutoModelForCausalLM, self.path), {}

    def __call__(self, path, body):
        with self.lock, torch.no_grad():
            return self.fault(path) or getattr(self, path.strip("/"))(**body or {})

    def model_info(self):
        return 200, {"model_path": self.path, "weight_version": self.version}

    def server_info(self):
        info = {"enable_lora": bool(self.max_lora_rank), "max_lora_rank": self.max_lora_rank}
        info |= {"max_req_len": self.context_length, "max_req_input_len": self.context_length - 6}
        return 200, info

    def count_bytes(self, folder):
        files = Path(folder).glob("*.safetensors")
        self.bytes_read.append(sum(x.nbytes for file in files for x in load_file(file).values()))

    def load_lora_adapter(self, lora_name, lora_path):
        if not self.max_lora_rank or lora_name in self.adapted:
            return 400, {"success": False}
        self.count_bytes(lora_path)
        self.adapted[lora_name] = peft.PeftModel.from_pretrained(
            copy.deepcopy(self.model), lora_path
        )
        return 200, {"success": True}

    def unload_lora_adapter(self, lora_name):
        del self.adapted[lora_name]
        return 200, {"success": True}

    def health_generate(self):
        return 200, b""

    def update_weights_from_disk(self, model_path, weight_version, flush_cache, abort_all_requests):
        try:
            self.model.load_state_dict(load(AutoModelForCausalLM, model_path).state_dict())
        except RuntimeError as error:
            return 400, {"success": False, "message": str(error)}
        self.count_bytes(model_path)
        self.path, self.version = model_path, weight_version
        return 200, {"success": True, "message": "Succeeded to update model weights."}

    def generate(self, input_ids, sampling_params, return_logprob, lora_path=None):
        if lora_path and lora_path not in self.adapted:
            return 400, {"error": {"message": "Got LoRA adapter that has never been loaded"}}
        model = self.adapted[lora_path] if lora_path else self.model
        self.requests += 1
        options, scored, reason = sampling_params, [], "length"
        generator = torch.Generator().manual_seed(options.get("sampling_seed", 42))
        while len(scored) < options["max_new_tokens"] and reason == "length":
            logits = model(torch.tensor([input_ids + [x[1] for x in scored]])).logits[0, -1]
            probs = (logits / (options["temperature"] or 1)).softmax(-1)
            token = int(probs.argmax())
            if options["temperature"]:
                token = int(torch.multinomial(probs, 1, generator=generator))
            scored.append([float(probs[token].log()), token, None])
            if token in options["stop_token_ids"] and not options["ignore_eos"]:
                reason = "stop"
        about = {"finish_reason": {"type": reason}, "weight_version": self.version}
        about |= {"output_token_logprobs": scored} if return_logprob else {}
        return 200, {"output_ids": [x[1] for x in scored], "meta_info": about}


@contextlib.contextmanager
def sglang(*mocks):
    with contextlib.ExitStack() as stack:
        urls = [stack.enter_context(serving(mock)) for mock in mocks]
        yield f"rollout.name=sglang rollout.server_urls=[{','.join(urls)}]"


@contextlib.contextmanager
def picoverl_serve(model, more_options=""):
    """Yield the process of a real server, and its port."""
    port = harness.free_port()
    options = f"--port {port} --max-model-len 300 --kv-cache-memory-bytes 20000000 {more_options}"
    command = [sys.executable, "-m", "picoverl", "serve", str(model), *options.split()]
    server = subprocess.Popen(command, env=listening.environment(), start_new_session=True)
    try:
        for _ in range(400):
            assert server.poll() is None
            with contextlib.suppress(OSError):
                request_json(f"http://127.0.0.1:{port}/health", None, 9, use_proxy=False)
                break
            time.sleep(1)
        yield psutil.Process(server.pid), port
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(60)
