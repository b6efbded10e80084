"""Measure what the critic is worth, with rewards along the way: `python -m benchmarks.critic`.

Each token is a move. `w` works, and earns the wage at once. `i` invests: it earns nothing, and
raises the wage by 1. So the best play gives up the early rewards: it invests for about half of the
game, and then works. The prompt is the first four moves.
"""

import argparse
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

import picoverl
from picoverl.cli.results import Run

VOCABULARY = {".": 0, "i": 1, "w": 2}  # the first is the stop token, which here wastes a move
PROMPT_MOVES = 4
MOVES = 24
SEEDS = (0, 1, 2)
STEPS = 60
LAST_STEPS = 10  # a run's result is its mean over these
SETTINGS = {
    "model.dtype": "float32",
    "rollout.name": "hf",
    "rollout.n": 2,
    "rollout.ignore_eos": True,
    "data.train_batch_size": 16,
    "data.max_prompt_length": PROMPT_MOVES,
    "data.max_response_length": MOVES,
    "actor.ppo_mini_batch_size": 16,
    "actor.optim.lr": 1e-3,
    "reward.num_workers": 0,
    "trainer.total_training_steps": STEPS,
    "trainer.save_freq": -1,
    "trainer.logger": [],
}
GAE = {"algorithm.adv_estimator": "gae", "algorithm.lam": 0.95, "critic.ppo_mini_batch_size": 4}
VARIANTS: dict[str, dict[str, Any]] = {
    "trained": GAE | {"critic.optim.lr": 1e-3},
    "untrained": GAE | {"critic.optim.lr": 0.0},
    # Its advantages are the whole returns from each move on, which no critic can bias.
    "none (REINFORCE++)": {"algorithm.adv_estimator": "reinforce_plus_plus"},
}


def play(wage: int, response_ids: list[int]) -> dict[str, Any]:
    """Reward each move with what it earns, as a share of the best play's total."""
    best = max((wage + invested) * (MOVES - invested) for invested in range(MOVES))
    earnings = []
    for move in response_ids:
        earnings.append(wage / best if move == VOCABULARY["w"] else 0.0)
        if move == VOCABULARY["i"]:
            wage += 1
    return {"score": 0.0, "token_rewards": earnings, "earned": sum(earnings)}


def openings() -> list[dict[str, Any]]:
    rows = []
    for moves in itertools.product("iw", repeat=PROMPT_MOVES):
        rows.append({"prompt": "".join(moves), "wage": 1 + moves.count("i")})
    return rows


def save_random_model(folder: Path, seed: int) -> None:
    shape = transformers.LlamaConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        bos_token_id=None,
        eos_token_id=VOCABULARY["."],
    )
    torch.manual_seed(seed)
    transformers.LlamaForCausalLM(shape).save_pretrained(folder)
    letters = tokenizers.Tokenizer(tokenizers.models.BPE(VOCABULARY, merges=[]))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, eos_token=".")
    tokenizer.save_pretrained(folder)


def train(folder: Path, seed: int, changes: dict[str, Any]) -> Run:
    save_random_model(folder / "model", seed)
    own = {
        "model.path": folder / "model",
        "data.train_files": openings(),
        "reward.custom_reward_function": play,
        "trainer.seed": seed,
        "trainer.default_local_dir": folder / "run",
    }
    picoverl.train(SETTINGS | own | changes)
    return Run.read(folder / "run", f"seed {seed}")


def at_the_end(run: Run, metric: str) -> float:
    values = list(run.series(metric).values())
    return statistics.fmean(values[-LAST_STEPS:])


def main(root: Path) -> None:
    print("| critic | share of the best earnings, by seed | explained variance |\n|---|---|---|")
    for name, changes in VARIANTS.items():
        runs = [train(root / name / str(seed), seed, changes) for seed in SEEDS]
        cells = [name]
        for metric in ("reward/earned/mean", "critic/vf_explained_var"):
            means = [at_the_end(run, metric) for run in runs if run.series(metric)]
            cells.append(", ".join(f"{mean:.2f}" for mean in means))
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
