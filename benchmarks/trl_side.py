"""Run TRL's GRPOTrainer on a `Job`, with the fastest settings that we have found for it."""

import copy
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers
import trl

from benchmarks.job import Job, compute_score, report, wait_for_turn

CPU_MICRO_BATCH = 4  # 8 is slower, and needs far more memory


class Stopwatch(transformers.TrainerCallback):
    generating = tokens = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        wait_for_turn()
        self.start = now()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        seconds = now() - self.start
        report({"step": seconds, "gen": self.generating}, self.tokens)


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def force_lengths(trainer: Any, job: Job) -> None:
    lengths = job.lengths * len(job.prompts)
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    engine = trainer.vllm_generation.llm if job.vllm else trainer.model
    generate, stop_id = engine.generate, tokenizer.eos_token_id

    def with_vllm(prompts: Any, sampling_params: Any, **options: Any) -> Any:
        per_sample = [copy.copy(sampling_params) for _ in lengths]
        for parameters, length in zip(per_sample, lengths, strict=True):
            parameters.max_tokens, parameters.ignore_eos = length, True
        return generate(prompts, sampling_params=per_sample, **options)

    def with_transformers(**options: Any) -> Any:
        last = options["input_ids"].shape[1] - 1 + torch.tensor(lengths)

        def stop_on_time(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            scores[:, stop_id] = torch.where(last == ids.shape[1], 1e4, -1e4).to(scores)
            return scores

        return generate(**options, logits_processor=[stop_on_time])

    engine.generate = with_vllm if job.vllm else with_transformers


def main(job: Job, folder: str) -> None:
    watch, samples = Stopwatch(), len(job.prompts) * len(job.lengths)
    micro_batch = samples if torch.cuda.is_available() else CPU_MICRO_BATCH

    def reward(completions: Any, completion_ids: Any, **_: Any) -> list[float]:
        watch.generating, watch.tokens = now() - watch.start, sum(map(len, completion_ids))
        return [compute_score(messages[0]["content"]) for messages in completions]

    settings = trl.GRPOConfig(
        folder,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=samples // micro_batch,
        num_generations=len(job.lengths),
        max_completion_length=max(job.lengths),
        learning_rate=1e-6,
        beta=0.001 if job.kl else 0.0,
        bf16=job.dtype == "bfloat16",
        model_init_kwargs={"dtype": torch.float32},  # master weights, as picoverl has them
        gradient_checkpointing=False,
        pad_to_multiple_of=None,  # on some GPUs its default pads prompts and responses to 128
        use_cpu=not torch.cuda.is_available(),
        use_vllm=job.vllm,
        vllm_mode="colocate",
        max_steps=1000,
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in job.prompts]
    data, processor = datasets.Dataset.from_list(rows), None
    if job.image:
        data = data.add_column("image", [job.image] * len(rows)).cast_column(
            "image", datasets.Image()
        )
        processor = transformers.AutoProcessor.from_pretrained(job.model, do_image_splitting=False)
    trainer = trl.GRPOTrainer(
        job.model, reward, settings, data, processing_class=processor, callbacks=[watch]
    )
    force_lengths(trainer, job)
    trainer.train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Job.from_command_line(), scratch)
