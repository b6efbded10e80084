"""`picoverl serve MODEL [OPTIONS]`: `vllm serve`, with the options that rollout.server_urls needs.

It runs as the main module, which vLLM's engine process imports again as `__mp_main__`. On a CPU,
that is how both processes get the replacement kernels.
"""

import os
import sys

from picoverl import distributed
from picoverl.engines import vllm_setup

OPTIONS = (
    *("--host", "127.0.0.1"),
    *("--generation-config", "vllm"),
    *("--logprobs-mode", "processed_logprobs"),
    *("--max-logprobs", "80"),  # enough for any rollout.top_k
    "--enable-scale-out",
    "--skip-tokenizer-init",
    "--language-model-only",  # a wrapper's processor would need the tokenizer
    "--disable-uvicorn-access-log",
)
# With any of these words, a server may span several machines, which have to reach each other.
SPANNING = {"--nnodes", "-n", "--data-parallel-address", "-dpa", "ray"}

if __name__ in ("__main__", "__mp_main__"):
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    model, user_options = sys.argv[2:3], sys.argv[3:]
    device_options = vllm_setup.prepare_to_serve(*model)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    words = " ".join(user_options).replace("=", " ").replace("_", "-").split()
    if "--enable-lora" in words:  # a run loads its adapter at each step
        os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    if SPANNING.isdisjoint(words):
        distributed.listen_on_loopback()
    sys.argv[1:] = ["serve", *model, *OPTIONS, *device_options, *user_options]
    main()
