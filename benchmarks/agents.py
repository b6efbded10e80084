"""Measure what an agent's episodes cost: `python -m benchmarks.agents`.

The model is tiny, so that the cost of processes, calls and sequences is not hidden behind it.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import transformers

import config
import train_ppo
from benchmarks.long_jobs import save_model
from picoverl.forward.model import FlopCounter
from picoverl.forward.packing import Pack
from rollout import BuiltinEngine

PROGRAMS = Path(__file__).with_name("agent_programs.py")
STEPS = 5


def train(root: Path, program: str, prompt: str, changes: str) -> Path:
    folder = Path(tempfile.mkdtemp(dir=root))
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": prompt}))
    settings = f"""model.path={root}/model model.dtype=float32 data.train_files={folder}/rows.jsonl
        rollout.agent.path={PROGRAMS} rollout.agent.name={program} rollout.name=hf
        rollout.ignore_eos=true data.train_batch_size=1 actor.ppo_mini_batch_size=1
        algorithm.adv_estimator=reinforce_plus_plus trainer.logger=[] trainer.save_freq=-1
        trainer.default_local_dir={folder}/run {changes}"""
    train_ppo.main(config.from_command_line(settings.split()))
    return folder / "run"


def lines_of(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_text().splitlines()))


def seconds_beyond_generating(root: Path, program: str, episodes: int) -> float:
    """Return the median time of a rollout, less the mean time for which the engine decodes."""
    complete = BuiltinEngine.complete
    decoding = []

    def timed_complete(*arguments: Any) -> Any:
        start = time.perf_counter()
        responses = complete(*arguments)
        decoding.append(time.perf_counter() - start)
        return responses

    changes = (
        f"rollout.n={episodes} data.max_response_length=8 trainer.total_training_steps={STEPS}"
    )
    with mock.patch.object(BuiltinEngine, "complete", timed_complete):
        steps = lines_of(train(root, program, "Hello", changes) / "metrics.jsonl")
    assert all(step["agent/calls/mean"] == 2 for step in steps)
    return statistics.median(step["timing_s/gen"] for step in steps) - sum(decoding) / STEPS


def trained_tokens(root: Path, start: int, reply: int, changes: str = "") -> tuple[int, int]:
    """Return the tokens that an update runs, and those of its sequences one by one."""
    packed = []

    def count(_: FlopCounter, pack: Pack, *__: Any) -> None:
        packed.append(pack.input_ids.numel())

    rollouts = Path(tempfile.mkdtemp(dir=root))
    changes += f""" rollout.n=4 data.max_prompt_length=12000 data.max_response_length={reply}
        trainer.total_training_steps=1 trainer.rollout_data_dir={rollouts}"""
    with mock.patch.object(FlopCounter, "add", count):
        train(root, "drops_its_reasoning", "x" * start, changes)
    sequences = [each for line in lines_of(rollouts / "1.jsonl") for each in line["sequences"]]
    assert len(sequences) == 4 * 20
    separate = sum(len(each["prompt_ids"]) + len(each["response_ids"]) - 1 for each in sequences)
    return sum(packed), separate


def main(root: Path) -> None:
    transformers.logging.disable_progress_bar()
    save_model(root / "model")
    for client in ("urllib", "openai"):
        one, many = (seconds_beyond_generating(root, f"waits_with_{client}", n) for n in (1, 64))
        print(
            f"64 episodes, not 1, with {client}: {many / one:.2f} times the time "
            f"({many:.2f} s, {one:.2f} s)"
        )
    for budget in ("null", 16384):  # the defaults on a CPU and on a GPU
        packed, separate = trained_tokens(
            root, 2000, 500, f"actor.ppo_max_token_len_per_gpu={budget}"
        )
        print(
            f"20 turns that drop their reasoning, with a budget of {budget}: "
            f"{packed / separate:.2f} of the tokens ({packed:,} of {separate:,})"
        )


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
