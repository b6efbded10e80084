"""What an earlier job left in the run folder. A job that would write over it moves it aside."""

import json
import shutil
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from picoverl import files
from picoverl.errors import notice

Lines = dict[int, dict[str, Any]]  # of metrics.jsonl, by step
RECORDS = ("config.yaml", "metrics.jsonl", "samples")


def read_metrics(path: Path) -> Lines:
    """Damaged lines are left out, and named."""
    lines, damaged = {}, []
    *whole, last = path.read_bytes().split(b"\n") if path.is_file() else [b""]
    for number, text in enumerate([*whole, last], start=1):
        try:
            line = json.loads(text.decode("utf-8-sig"))
            if not all(isinstance(x, int | float | None) for x in line.values()):
                raise ValueError
            lines[int(line["step"])] = line
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            damaged += [number] if text.strip() and number <= len(whole) else []  # else cut short
    if damaged:
        notice(f"warning: {path} has {len(damaged)} damaged lines, from line {damaged[0]} on.")
    return lines


def place_for(path: Path) -> Path:
    """Named for when it was written, so that a model that is moved later finds its records."""
    file = path / "config.json" if (path / "config.json").exists() else path
    written = datetime.fromtimestamp(file.stat().st_mtime)
    return path.parent / "earlier" / written.strftime("%Y%m%d-%H%M%S-%f")


def keep_records(folder: Path, step: int, lines: Lines, sample_folders: Iterable[Path]) -> None:
    """Before a run goes on from `step`. The model in hf/ stays until there is a new one.

    Without such a model, the steps after a checkpoint are this job's own, and are just run again.
    """
    model, metrics = folder / "hf", folder / "metrics.jsonl"
    has_model = model.exists() and not place_for(model).exists()
    is_ahead = any(each > step for each in lines)
    if step and not (has_model and is_ahead):
        return
    place = None
    if has_model or (lines and metrics.exists()):
        place = place_for(model if has_model else metrics)
        with files.new_folder(place) as draft:
            for path in filter(Path.exists, (folder / name for name in RECORDS)):
                (shutil.copytree if path.is_dir() else shutil.copy2)(path, draft / path.name)
        notice(f"{folder} holds an earlier job's results. What this one replaces goes to {place}.")
    for samples in sample_folders:
        found = [path for path in samples.glob("*.jsonl") if path.stem.isdecimal()]
        if later := [path for path in found if step == 0 or int(path.stem) > step]:
            aside = samples / "earlier" / (place or place_for(later[0])).name
            with files.writing(aside):
                aside.mkdir(parents=True, exist_ok=True)
                for path in later:
                    path.rename(aside / path.name)
            notice(f"An earlier job's files in {samples} go to {aside}.")


def place_for_model(model: Path) -> Path | None:
    """None if it is this job's own, from a checkpoint that the job has now gone beyond."""
    place = place_for(model) / model.name if model.exists() else None
    return place if place and place.parent.exists() and not place.exists() else None
