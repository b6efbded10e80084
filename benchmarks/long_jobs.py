"""Measure a huge row, long responses and many turns: `python -m benchmarks.long_jobs`.

The model is tiny, so that what grows with the job is not hidden behind it.
"""

import argparse
import json
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import config
import train_ppo
from benchmarks import job


class Environment:
    def step(self, message: str) -> tuple[str, float, bool]:
        return "Go on.", job.compute_score(message), False


def save_model(folder: Path, family: str = "llama", **sizes: int) -> None:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({c: index for index, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    tokenizer.save_pretrained(folder)
    small = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    settings = transformers.AutoConfig.for_model(
        family,
        **sizes or small | {"num_attention_heads": 2},
        vocab_size=len(tokenizer),
        max_position_embeddings=131072,
        eos_token_id=tokenizer.eos_token_id,
    )
    transformers.AutoModelForCausalLM.from_config(settings).save_pretrained(folder)


def train(root: Path, changes: str) -> tuple[float, float]:
    """Return the peak memory in GB, and the median seconds of a step."""
    folder = Path(tempfile.mkdtemp(dir=root))
    settings = f"""model.path={root}/model model.dtype=float32 data.train_files={root}/plain.jsonl
        algorithm.adv_estimator=grpo rollout.name=hf rollout.n=2 rollout.ignore_eos=true
        data.train_batch_size=1 actor.ppo_mini_batch_size=1 data.max_response_length=8
        reward.custom_reward_function.path={job.__file__} trainer.total_training_steps=1
        trainer.logger=[] trainer.save_freq=-1 trainer.default_local_dir={folder} {changes}"""
    train_ppo.main(config.from_command_line(settings.split()))
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return job.peak_bytes() / 1e9, statistics.median(line["timing_s/step"] for line in lines)


def alone(root: Path, changes: str) -> tuple[float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(train, root, changes).result()


def main(root: Path) -> None:
    transformers.logging.disable_progress_bar()
    save_model(root / "model")
    plain, huge = (json.dumps({"prompt": text}) + "\n" for text in ("Hello", "a word " * 1_086_000))
    (root / "plain.jsonl").write_text(plain)
    (root / "huge.jsonl").write_text(plain + huge)
    with_huge = f"data.train_files={root}/huge.jsonl data.filter_overlong_prompts=true"
    for title, small, large in [
        ("A 7.6 MB prompt that is dropped", "", with_huge),
        (
            "Responses of 12,000 tokens, not 3,000",
            *(f"data.max_response_length={n}" for n in (3000, 12000)),
        ),
    ]:
        before, after = alone(root, small)[0], alone(root, large)[0]
        print(f"{title}: {after / before:.2f} times the memory ({after:.2f} GB, {before:.2f} GB)")

    key = "rollout.multi_turn"
    game = f"""{key}.enable=true {key}.environment.path={__file__} {key}.max_turn_length=8
        data.max_response_length=8000 rollout.n=8 trainer.total_training_steps=5"""
    few, many = (alone(root, f"{game} {key}.max_assistant_turns={n}")[1] for n in (10, 100))
    print(f"100 turns, not 10: {many / few:.1f} times the time ({many:.2f} s, {few:.2f} s)")


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
