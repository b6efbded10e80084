"""One long prompt among short ones, on the built-in engine: `python -m benchmarks.long_prompt`.

Each batch runs in a process of its own, on a small Llama with random weights. Memory is the
process's peak, above its size before the batch.
"""

import subprocess
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.job import peak_bytes, resident_bytes
from picoverl import distributed
from picoverl.engines.decoding import SharedPromptDecoder
from picoverl.forward import attention

NEW_TOKENS = 32
BATCHES = {  # the prompts' lengths, and the samples for each
    "127 prompts of 20 tokens": ([20] * 127, 1),
    "one of 4,000": ([4000], 1),
    "both together": ([4000] + [20] * 127, 1),
    "16 of 60 to 210, with 8 samples each": (list(range(60, 220, 10)), 8),
}


@torch.inference_mode()
def measure(name: str) -> None:
    lengths, n = BATCHES[name]
    device = distributed.device()
    config = LlamaConfig(
        vocab_size=512,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = LlamaForCausalLM(config).to(device)
    attention.choose(model, attention.NAME)
    prompts = []
    for length in lengths:
        prompts += [torch.randint(config.vocab_size, (length,))] * n

    at_the_start = 0 if device.type == "cuda" else resident_bytes("VmRSS")
    start = time.perf_counter()
    decoder = SharedPromptDecoder(model, prompts, NEW_TOKENS)
    logits = decoder.start()
    for _ in range(NEW_TOKENS):
        logits = decoder.advance(logits.argmax(-1))
    logits.cpu()  # this waits for a GPU
    seconds = time.perf_counter() - start
    print(f"| {name} | {(peak_bytes() - at_the_start) / 1e6:.0f} MB | {seconds:.2f} s |")


def main() -> None:
    print("| batch | memory | time |\n|---|---|---|", flush=True)
    for name in BATCHES:
        subprocess.run([sys.executable, "-m", "benchmarks.long_prompt", name], check=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        main()
