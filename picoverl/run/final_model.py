"""Points a run's settings at its exported model, for validating that."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from picoverl import protocols
from picoverl.compose.values import plain
from picoverl.compose.yaml_files import YamlFile
from picoverl.errors import notice
from picoverl.run import checkpoints
from picoverl.settings import schema
from picoverl.settings.loader import Command

C = TypeVar("C", bound=protocols.Config)


def settings_for(model: Path) -> dict[str, Any]:
    """An export holds the adapter, the changed config and the tokenizer with its template."""
    cleared = ("lora_adapter_path", "tokenizer_path", "custom_chat_template")
    changes: dict[str, Any] = {"path": str(model), "lora_rank": 0, "override_config": {}}
    changes |= dict.fromkeys(cleared)
    return {f"model.{name}": value for name, value in changes.items()}


def if_that_is_to_be_validated(command: Command[C]) -> Command[C]:
    """trainer.val_only falls back on hf/, in a folder whose run began from the same model."""
    trainer = command.config.trainer
    if not (trainer.val_only and trainer.resume_mode == "auto" and trainer.default_local_dir):
        return command
    folder = Path(trainer.default_local_dir).expanduser()
    is_finished = (folder / "hf").is_dir() and (folder / "config.yaml").is_file()
    if not is_finished or checkpoints.in_folder(folder):
        return command
    began_from = plain(YamlFile(folder / "config.yaml").tree).get("model", {}).get("path")
    if not checkpoints.is_same(began_from, command.config.model.path):
        return command
    notice(f"Validating {folder / 'hf'}, since the run has no checkpoint.")
    return replace(command, config=schema.replaced(command.config, settings_for(folder / "hf")))
