"""Compare the three trainer modes on long-tailed lengths: `python -m benchmarks.asynchronous`."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import config
import rollout
import train_ppo
from benchmarks import job
from picoverl import distributed
from picoverl.extensions.multi_turn.turn_loop import Conversation

STEPS, UNTIMED = 24, 4
MEDIAN, SIGMA, LONGEST = 32, 1.2, 1024  # of the responses' log-normal lengths
SETTINGS = f"""rollout.name=hf model.dtype=float32 rollout.n=4 rollout.ignore_eos=true
    algorithm.adv_estimator=grpo data.train_files=builtin:arithmetic data.train_batch_size=8
    actor.ppo_mini_batch_size=8 data.max_response_length={LONGEST} trainer.logger=[]
    trainer.total_training_steps={STEPS} trainer.save_freq=-1 reward.num_workers=0
    reward.custom_reward_function.path={job.__file__}"""
SEPARATE = """rollout.nnodes=1 rollout.n_gpus_per_node=1
    trainer.v1.separate_async.parameter_sync_step=1"""


def length_of(seed: int) -> int:
    """Return a sample's length, which follows from its seed and so is the same in every mode."""
    length = round(MEDIAN * random.Random(seed).lognormvariate(0, SIGMA))
    return max(1, min(length, LONGEST))


def train(arguments: list[str]) -> None:
    complete, begin = rollout.BuiltinEngine.complete, Conversation.__init__

    def complete_with_lengths(engine: Any, requests: Any, sampling: Any) -> Any:
        requests = [request._replace(max_tokens=length_of(request.seed)) for request in requests]
        return complete(engine, requests, sampling)

    def begin_with_length(conversation: Any, dialogue: Any, seed: int, max_tokens: int) -> None:
        begin(conversation, dialogue, seed, length_of(seed))

    command = config.from_command_line(arguments)
    forced_lengths: Any = mock.patch.object(
        rollout.BuiltinEngine, "complete", complete_with_lengths
    )
    if command.config.is_async:  # a sample may then take several requests
        forced_lengths = mock.patch.object(Conversation, "__init__", begin_with_length)
    with forced_lengths:
        train_ppo.main(command)


def measure(mode: str, root: Path) -> list[dict[str, float]]:
    ranks, more = 1, ""
    if mode == "separate_async":
        ranks, more = 2, SEPARATE
    command = f"""-m picoverl.cli.torchrun --nproc_per_node={ranks}
        -m benchmarks.asynchronous {SETTINGS} {more} model.path={root}/model
        trainer.v1.trainer_mode={mode} trainer.default_local_dir={root}/{mode}"""
    subprocess.run([sys.executable, *command.split()], check=True)
    lines = (root / mode / "metrics.jsonl").read_text().splitlines()
    return [line for line in map(json.loads, lines) if UNTIMED < line["step"] < STEPS]


def main(root: Path) -> None:
    name = config.Config().model.path
    shape = {"hidden_size": 192, "intermediate_size": 512, "num_attention_heads": 3}
    small = transformers.AutoConfig.from_pretrained(name, num_key_value_heads=1, **shape)
    small.num_hidden_layers = 12
    transformers.AutoModelForCausalLM.from_config(small).save_pretrained(root / "model")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(root / "model")
    rates = []
    for mode in ("sync", "colocate_async", "separate_async"):
        lines = measure(mode, root)
        seconds = sum(line["timing_s/step"] for line in lines)
        waiting = sum(line["timing_s/gen"] for line in lines)
        rates.append(sum(32 * line["response_length/mean"] for line in lines) / seconds)
        dropped = sum(line.get("training/off_policy/evicted_samples", 0) for line in lines)
        print(
            f"{mode}: {seconds / len(lines):.1f} s per step, {waiting / seconds:.0%} of it waiting "
            f"for samples; {rates[-1]:.0f} tokens per second, {rates[-1] / rates[0]:.2f} times "
            f"sync's; {dropped:.0f} groups dropped"
        )
    sides = (seconds - waiting, sum(line["perf/generating_seconds"] for line in lines))
    print(
        f"Its sides take {sides[0] / len(lines):.1f} s and {sides[1] / len(lines):.1f} s, and a "
        f"step {seconds / max(sides):.2f} times the longer."
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        with distributed.exiting_together():
            train(sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as folder:
            main(Path(folder))
