"""Find the folders that `hydra.searchpath` adds to the root file's."""

import sys
from collections.abc import Sequence
from pathlib import Path

from picoverl.compose.composer import Override
from picoverl.compose.interpolate import resolve_key
from picoverl.compose.values import merge, plain, under
from picoverl.compose.yaml_files import YamlFile

KEY = "hydra.searchpath"


def search_path(root_file: Path, overrides: Sequence[Override]) -> list[Path]:
    """Return those of the folders that exist. As in Hydra, a missing one is no error."""
    tree = YamlFile(root_file).tree if root_file.is_file() else {}
    for override in overrides:
        if override.key == KEY:
            tree = merge(tree, under(tuple(KEY.split(".")), override.value))
    entries = resolve_key(plain(tree), KEY) or []
    if not isinstance(entries, list):
        entries = [entries]
    folders = []
    for entry in entries:
        folders += [folder for folder in _candidates(str(entry)) if folder.is_dir()]
    return folders


def _candidates(entry: str) -> list[Path]:
    """Return where `file://folder` or `pkg://package.folder` may be. Nothing is imported."""
    if not entry.startswith("pkg://"):
        return [Path(entry.removeprefix("file://")).expanduser()]
    folder = entry.removeprefix("pkg://").replace(".", "/")
    return [Path(root, folder) for root in [".", *sys.path]]
