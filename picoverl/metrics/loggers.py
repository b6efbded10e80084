"""TensorBoard and Weights & Biases. One that fails is reported once and dropped."""

import importlib.util
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

from picoverl import protocols
from picoverl.errors import first_line, notice
from picoverl.metrics.validation import Record
from picoverl.settings import schema

FIELDS = ("input", "output", "score")


class LoggerSettings(protocols.Dataclass, Protocol):
    @property
    def trainer(self) -> protocols.Trainer: ...


class TensorBoard:
    def __init__(self, config: LoggerSettings, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        path = os.environ.get("TENSORBOARD_DIR") or str(folder / "tensorboard")
        # It hides what an earlier attempt logged for the steps that are run again.
        self.writer = SummaryWriter(path, purge_step=first_step + 1 if first_step else 0)

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        for name, value in metrics.items():
            self.writer.add_scalar(name, value, step)
        if samples:
            text = "\n\n".join(f"{name}: {each[name]}" for each in samples for name in FIELDS)
            as_code = "\n".join("    " + line for line in re.split("\r\n?|\n", text))  # no Markdown
            self.writer.add_text("val/generations", as_code, step)
        self.writer.flush()

    def close(self) -> None:
        self.writer.close()


class Wandb:
    def __init__(self, config: LoggerSettings, folder: Path, first_step: int) -> None:
        import wandb

        id_file = folder / "wandb_id"  # so that a resumed run stays one run
        if not (first_step and id_file.exists()):
            id_file.write_text(secrets.token_hex(6))
        self.make_table = wandb.Table
        self.run = wandb.init(
            project=config.trainer.project_name,
            name=config.trainer.experiment_name,
            config=schema.to_tree(config),
            dir=folder,
            id=id_file.read_text(),
            resume="allow",
            settings=wandb.Settings(silent=True, console="off", login_timeout=30, init_timeout=60),
        )
        self.run.define_metric("*", step_metric="step")  # its own counter cannot go back

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        entries: dict[str, Any] = {"step": step, **metrics}
        if samples:
            rows = [[each[name] for name in FIELDS] for each in samples]
            entries["val/generations"] = self.make_table(columns=list(FIELDS), data=rows)
        self.run.log(entries)

    def close(self) -> None:
        self.run.finish()


KINDS: dict[str, Callable[[LoggerSettings, Path, int], Any]] = {
    "tensorboard": TensorBoard,
    "wandb": Wandb,
}


def problems(names: tuple[str, ...]) -> Iterator[str]:
    for name in names:
        if name in ("tensorboard", "wandb") and importlib.util.find_spec(name) is None:
            yield f"trainer.logger: {name} is not installed. Run `pip install {name}`, or drop it."


class Loggers:
    def __init__(self, config: LoggerSettings, folder: Path, first_step: int) -> None:
        for name in sorted(set(config.trainer.logger) - {"console", *KINDS}):
            notice(f"warning: trainer.logger: {name} gets nothing, as it is not in loggers.KINDS.")
        self.open: dict[str, Any] = {k: x for k, x in KINDS.items() if k in config.trainer.logger}
        self.open = self._each(lambda kind: kind(config, folder, first_step))

    def log(self, step: int, metrics: dict[str, float], samples: list[Record]) -> None:
        self._each(lambda logger: logger.log(step, metrics, samples))

    def close(self) -> None:
        self._each(lambda logger: logger.close())

    def _each(self, action: Callable[[Any], Any]) -> dict[str, Any]:
        results = {}
        for name, logger in list(self.open.items()):
            try:
                results[name] = action(logger)
            except Exception as error:
                del self.open[name]
                notice(
                    f"warning: the logger {name} failed, and is off from here on: "
                    f"{first_line(error)}. metrics.jsonl still gets everything."
                )
        return results
