"""Read what an earlier job left in the run folder, and move it aside before it is overwritten."""

import json
import shutil
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from picoverl import files
from picoverl.errors import notice
from picoverl.run import provenance

Lines = dict[int, dict[str, Any]]  # the lines of metrics.jsonl, by step
RECORDS = ("config.yaml", "metrics.jsonl", provenance.FILE, "samples")


def read_metrics(path: Path) -> Lines:
    """Read metrics.jsonl. Damaged lines are left out, with a warning."""
    if not path.is_file():
        return {}
    texts = path.read_bytes().split(b"\n")
    lines, damaged = {}, []
    for number, text in enumerate(texts, start=1):
        try:
            line = json.loads(text.decode("utf-8-sig"))
            if not all(isinstance(value, int | float | None) for value in line.values()):
                raise ValueError
            lines[int(line["step"])] = line
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            # A last line without its newline is normal: the job was killed while writing it.
            if text.strip() and number < len(texts):
                damaged.append(number)
    if damaged:
        notice(f"warning: {path} has {len(damaged)} damaged lines, from line {damaged[0]} on.")
    return lines


def archive_for(path: Path) -> Path:
    """Return the folder earlier/<time> for a file or a model, by the time when it was written.

    A model is moved later than its job's records, and finds their folder by this name.
    """
    dated_file = path
    if (path / "config.json").exists():
        dated_file = path / "config.json"
    written = datetime.fromtimestamp(dated_file.stat().st_mtime)
    return path.parent / "earlier" / written.strftime("%Y%m%d-%H%M%S-%f")


def archive_records(folder: Path, step: int, lines: Lines, sample_folders: Iterable[Path]) -> None:
    """Copy an earlier job's records to earlier/, before a new job continues from `step`.

    The model in hf/ stays where it is until there is a new one: see `destination_of_old_model`.
    """
    model, metrics = folder / "hf", folder / "metrics.jsonl"
    has_unarchived_model = model.exists() and not archive_for(model).exists()
    has_later_steps = max(lines, default=0) > step
    if step > 0 and not (has_unarchived_model and has_later_steps):
        return  # this is a plain resume, which just runs the steps after its checkpoint again

    archive = None
    if has_unarchived_model:
        archive = archive_for(model)
    elif lines:
        archive = archive_for(metrics)
    if archive:
        with files.new_folder(archive) as draft:
            for name in RECORDS:
                if (folder / name).is_dir():
                    shutil.copytree(folder / name, draft / name)
                elif (folder / name).exists():
                    shutil.copy2(folder / name, draft / name)
        notice(f"{folder} holds an earlier job's results. They are kept in {archive}.")
    for sample_folder in sample_folders:
        _archive_sample_files(sample_folder, step, archive)


def _archive_sample_files(folder: Path, step: int, run_archive: Path | None) -> None:
    """Move the <step>.jsonl files that a job from `step` would overwrite to earlier/."""
    replaced = []
    for path in folder.glob("*.jsonl"):
        if path.stem.isdecimal() and (step == 0 or int(path.stem) > step):
            replaced.append(path)
    if not replaced:
        return
    name = (run_archive or archive_for(replaced[0])).name
    archive = folder / "earlier" / name
    with files.writing(archive):
        archive.mkdir(parents=True, exist_ok=True)
        for path in replaced:
            path.rename(archive / path.name)
    notice(f"An earlier job's files in {folder} are moved to {archive}.")


def destination_of_old_model(model: Path) -> Path | None:
    """Return where the existing hf/ goes when a new one is written, or None to delete it.

    It is kept if its job's records were archived. If not, this run has only been extended.
    """
    if not model.exists():
        return None
    destination = archive_for(model) / model.name
    if destination.parent.exists() and not destination.exists():
        return destination
    return None
