"""Run picoverl on a `Job`, with FSDP and all its checks."""

import itertools
import json
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import config
import rollout
import train_ppo
from benchmarks import job as shared
from benchmarks import techniques
from benchmarks.job import Job
from picoverl.run.monitor import Monitor


def arguments(job: Job, folder: Path) -> list[str]:
    data = folder / "prompts.jsonl"
    placeholder = "<image>" if job.image else ""
    rows = [{"prompt": placeholder + text, "images": [job.image]} for text in job.prompts]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    words = f"""model.dtype={job.dtype}
        algorithm.adv_estimator=grpo actor.use_kl_loss={job.kl} rollout.n={len(job.lengths)}
        rollout.name={"vllm" if job.vllm else "hf"} rollout.ignore_eos=true
        data.train_batch_size={len(job.prompts)} actor.ppo_mini_batch_size={len(job.prompts)}
        data.max_prompt_length=1024 data.max_response_length={max(job.lengths)}
        trainer.total_training_steps=1000 trainer.logger=[] trainer.save_freq=-1
        data.mm_processor_kwargs.do_image_splitting=false"""
    paths = {
        "model.path": job.model,
        "data.train_files": data,
        "reward.custom_reward_function.path": shared.__file__,
        "trainer.default_local_dir": folder,
    }
    return [*words.split(), *(f"{key}={path}" for key, path in paths.items()), *job.settings]


def main(job: Job, folder: Path) -> None:
    engine_class = rollout.VllmEngine if job.vllm else rollout.BuiltinEngine
    report, run = Monitor.report, train_ppo.Trainer.run

    def with_forced_lengths(engine: Any, requests: Any, sampling: Any) -> Any:
        forced = []
        for request, length in zip(requests, itertools.cycle(job.lengths)):
            forced.append(request._replace(max_tokens=length))
        return complete(engine, forced, sampling)

    def after_a_turn(trainer: Any) -> None:
        shared.wait_for_turn()
        run(trainer)

    def reporting(monitor: Any, step: int) -> None:
        metrics = dict(monitor.metrics)
        report(monitor, step)
        seconds = {k.removeprefix("timing_s/"): x for k, x in metrics.items() if "timing_s/" in k}
        samples = len(job.prompts) * len(job.lengths)
        shared.report(seconds, metrics["response_length/mean"] * samples)
        shared.wait_for_turn()

    with techniques.SWITCHES[job.without]():
        complete = engine_class.complete  # a switch may have replaced it
        with (
            mock.patch.object(engine_class, "complete", with_forced_lengths),
            mock.patch.object(train_ppo.Trainer, "run", after_a_turn),
            mock.patch.object(Monitor, "report", reporting),
        ):
            train_ppo.main(config.from_command_line(arguments(job, folder)))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Job.from_command_line(), Path(scratch))
