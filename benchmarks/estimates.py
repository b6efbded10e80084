"""Print --check's memory estimates for 80 GB cards: `python -m benchmarks.estimates`."""

import argparse
from types import SimpleNamespace
from typing import Any

import numpy as np
import transformers

import config
from picoverl.extensions.lora import Adapter
from picoverl.models.source import ModelSource
from picoverl.run import memory

SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)
QWEN = {"vocab_size": 152064}
TIED = QWEN | {"tie_word_embeddings": True}
EXPERTS = {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
}
HYBRID = {
    "vocab_size": 248320,
    "tie_word_embeddings": True,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, int]]] = {  # Qwen's, Llama's, Gemma's
    "tiny": ("qwen2", (64, 128, 2, 2, 1), {"vocab_size": 512}),
    "0.5B": ("qwen2", (896, 4864, 24, 14, 2), TIED),
    "1.5B": ("qwen2", (1536, 8960, 28, 12, 2), TIED),
    "7B": ("qwen2", (3584, 18944, 28, 28, 4), QWEN),
    "32B": ("qwen2", (5120, 27648, 64, 40, 8), QWEN),
    "70B": ("llama", (8192, 28672, 80, 64, 8), {"vocab_size": 128256}),
    "30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), EXPERTS),
    "Qwen3.5-2B": ("qwen3_5_text", (2048, 6144, 24, 8, 2), HYBRID),
    "Gemma 2 9B": ("gemma2", (3584, 14336, 42, 16, 8), {"head_dim": 256}),
}
JOB = """--recipe gsm8k_grpo data.max_prompt_length=1024 data.max_response_length=2048
    rollout.max_num_seqs=64 model.dtype=bfloat16"""
OFFLOAD = "actor.fsdp_config.optimizer_offload=true"
TENSOR = "rollout.tensor_model_parallel_size"
MIXTURE = "model_engine=megatron actor.megatron.expert_model_parallel_size=8"
DENSE = "model_engine=megatron actor.megatron.tensor_model_parallel_size=8"
PLANS = (
    ("0.5B", 1, ""),
    ("1.5B", 1, ""),
    ("7B", 8, ""),
    ("7B", 4, OFFLOAD),
    ("7B", 1, "model.lora_rank=32"),
    ("32B", 32, f"{TENSOR}=4 actor.ppo_max_token_len_per_gpu=8192"),
    ("32B", 4, f"{TENSOR}=4 model.lora_rank=32"),
    ("30B-A3B", 16, f"{TENSOR}=4 {MIXTURE}"),
    ("70B", 32, f"{TENSOR}=8 {DENSE} actor.ppo_max_token_len_per_gpu=8192"),
)


def source_of(size: str, lora_rank: int, **changes: int) -> ModelSource:
    family, sizes, more = SHAPES[size]
    fields = dict(zip(SIZES, sizes, strict=True)) | more | changes
    shape = transformers.AutoConfig.for_model(family, dtype="bfloat16", **fields)
    adapter = Adapter.new(lora_rank, 16, ("all-linear",), ()) if lora_rank else None
    return ModelSource("model.path", size, shape, None, None, adapter=adapter)


def setup_of(size: str, ranks: int, settings: str) -> Any:
    cfg = config.from_command_line(f"{JOB} {settings}".split()).config
    longest = cfg.data.max_prompt_length
    cache = SimpleNamespace(lengths=np.array([longest]))
    return SimpleNamespace(
        config=cfg,
        plan=config.make_plan(cfg, ()),
        policy=source_of(size, cfg.model.lora_rank, **cfg.model.override_config),
        critic=None,
        teachers={},
        scorer=SimpleNamespace(model=None),
        prompts=SimpleNamespace(longest=longest, cache=cache, rows=[0]),
        ranks=ranks,
        on_gpu=True,
    )


def table() -> str:
    lines = ["| model | GPUs | settings | held | at the peak of an update |", "|---" * 5 + "|"]
    for size, ranks, settings in PLANS:
        setup = setup_of(size, ranks, settings)
        need = memory.estimate(setup)
        shown = " ".join(f"`{word}`" for word in settings.split())
        sizes = f"{need.held / 1e9:.0f} GB | {(need.held + need.updating) / 1e9:.0f} GB"
        lines.append(f"| {size} | {ranks} | {shown} | {sizes} |")
    return "\n".join(lines)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(table())
