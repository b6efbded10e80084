"""Time a step of each family's tiny model: `python -m benchmarks.families`."""

import argparse
import json
import tempfile
from pathlib import Path

import transformers

from benchmarks import long_jobs

SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# Three layers in four are recurrent, as in the published models.
HYBRID = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
HYBRID |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
FAMILIES: dict[str, dict[str, int]] = {
    "qwen3": {},
    "qwen3_5_text": HYBRID,
    "gemma3_text": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": HYBRID | EXPERTS | {"shared_expert_intermediate_size": 64},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
}
JOB = """data.train_batch_size=4 actor.ppo_mini_batch_size=4 rollout.n=8
    data.max_response_length=64 trainer.total_training_steps=7 trainer.save_freq=-1"""


def main(root: Path) -> None:
    transformers.logging.disable_progress_bar()
    rows = [json.dumps({"prompt": "a word " * (12 + row)}) + "\n" for row in range(4)]
    (root / "plain.jsonl").write_text("".join(rows))
    plain = None
    for family, fields in FAMILIES.items():
        long_jobs.save_model(root / "model", family, **SIZES | fields)
        seconds = long_jobs.alone(root, JOB)[1]
        plain = plain or seconds
        print(f"{family}: {seconds:.2f} s per step, {seconds / plain:.2f} times the first")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
