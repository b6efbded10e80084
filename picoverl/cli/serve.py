"""`vllm serve`, with the options that rollout.server_urls needs, and on a CPU with our kernels.

`picoverl serve MODEL [OPTIONS]` runs this file.
"""

import os
import sys

from picoverl.engines import vllm_setup

OPTIONS = """--host 127.0.0.1 --enable-scale-out --skip-tokenizer-init --generation-config vllm
    --logprobs-mode processed_logprobs --disable-uvicorn-access-log"""

if __name__ in ("__main__", "__mp_main__"):  # the second is vLLM's engine process
    os.environ["VLLM_SERVER_DEV_MODE"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    own_options = vllm_setup.prepare_to_serve()

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv[1:] = ["serve", *sys.argv[1:2], *OPTIONS.split(), *own_options, *sys.argv[2:]]
    main()
