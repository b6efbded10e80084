"""--check's memory estimates for 80 GB cards, as a table: `python -m benchmarks.estimates`."""

from types import SimpleNamespace

import transformers

import config
from picoverl.models.lora import Adapter
from picoverl.models.source import ModelSource
from picoverl.run import memory

# Qwen2.5's shapes: width, inner width, layers, heads, key-value heads.
SHAPES = {
    "0.5B": (896, 4864, 24, 14, 2),
    "7B": (3584, 18944, 28, 28, 4),
    "32B": (5120, 27648, 64, 40, 8),
}
JOB = """--recipe gsm8k_grpo data.max_prompt_length=1024 data.max_response_length=2048
    rollout.max_num_seqs=64"""
OFFLOAD = "actor.fsdp_config.optimizer_offload=true"
TENSOR = "rollout.tensor_model_parallel_size"
PLANS = (
    ("0.5B", 1, ""),
    ("7B", 8, ""),
    ("7B", 4, OFFLOAD),
    ("7B", 1, "model.lora_rank=32"),
    ("32B", 32, f"{TENSOR}=4 actor.ppo_max_token_len_per_gpu=8192"),
    ("32B", 4, f"{TENSOR}=4 model.lora_rank=32"),
)


def source_of(size: str, lora_rank: int) -> ModelSource:
    width, inner, layers, heads, kv_heads = SHAPES[size]
    shape = transformers.Qwen2Config(
        vocab_size=152064,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=size == "0.5B",
        dtype="bfloat16",
    )
    adapter = Adapter.new(lora_rank, 16, ("all-linear",), ()) if lora_rank else None
    return ModelSource("model.path", size, shape, None, None, adapter=adapter)


def table() -> str:
    lines = ["| model | GPUs | settings | held | at the peak of an update |", "|---" * 5 + "|"]
    for size, ranks, settings in PLANS:
        cfg = config.from_command_line(f"{JOB} {settings}".split()).config
        setup = SimpleNamespace(
            config=cfg,
            plan=config.make_plan(cfg, ()),
            policy=source_of(size, cfg.model.lora_rank),
            critic=None,
            teachers={},
            scorer=SimpleNamespace(model=None),
            prompts=SimpleNamespace(longest=cfg.data.max_prompt_length),
            ranks=ranks,
            on_gpu=True,
        )
        each, shown = memory.estimate(setup), " ".join(f"`{word}`" for word in settings.split())
        sizes = f"{each.held / 1e9:.0f} GB | {(each.held + each.updating) / 1e9:.0f} GB"
        lines.append(f"| {size} | {ranks} | {shown} | {sizes} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
