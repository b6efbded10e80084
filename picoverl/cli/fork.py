"""`picoverl fork`, and the handover of each command to the fork that it is typed in.

A fork is a folder with the stage files, configs/, its own copy of this package, and `MARKER`.
"""

import importlib.metadata
import os
import shutil
import sys
from pathlib import Path

from picoverl import __version__
from picoverl.errors import ConfigError, notice
from picoverl.runner.user_imports import STAGE_MODULES

PACKAGE = Path(__file__).parents[1]
# A wheel keeps the stage files inside the package, where their plain names shadow no other module.
STAGES = PACKAGE / "stages" if (PACKAGE / "stages").is_dir() else PACKAGE.parent
STAGE_FILES = tuple(f"{name}.py" for name in STAGE_MODULES)
MARKER = "picoverl-fork.txt"  # it is also the fork's requirements file

# The fork's folder goes first on the path, so that `picoverl` names its package.
HANDOVER = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
runpy.run_module("picoverl", run_name="__main__", alter_sys=True)
"""


def fork(folder: Path, /) -> None:
    """Copy the whole trainer to a folder, for editing. No later release changes the copy.

    Args:
        folder: Where to put it. Nothing in it is overwritten.
    """
    from picoverl.run import edited_code

    folder = folder.expanduser()
    names = [*STAGE_FILES, "configs", "picoverl", MARKER]
    taken = [name for name in names if os.path.lexists(folder / name)]
    if taken:
        raise ConfigError(f"{folder} already has {', '.join(taken)}. Name another folder.")
    for source in (PACKAGE, STAGES / "configs"):
        if Path(os.path.realpath(folder)).is_relative_to(source.resolve()):
            raise ConfigError(f"{folder} is inside {source}, which is copied. Name another folder.")

    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in STAGE_FILES:
            shutil.copyfile(STAGES / name, folder / name)
        _copy_folder(STAGES / "configs", folder / "configs")
        _copy_folder(PACKAGE, folder / "picoverl")
        edited_code.write_originals(STAGES, folder / "picoverl")
        (folder / MARKER).write_text(_marker_text(), encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error}. Name another folder.") from None
    print(f"Copied the trainer to {folder}. In that folder, every picoverl command runs the copy.")
    print(f"Another environment needs only: pip install -r {folder / MARKER}")


def _copy_folder(source: Path, target: Path) -> None:
    """Copy the files without their permissions, since an install may be read-only."""
    target.mkdir()
    for path in source.iterdir():
        if path.name == "__pycache__" or path == STAGES:
            continue
        if path.is_dir():
            _copy_folder(path, target / path.name)
        else:
            shutil.copyfile(path, target / path.name)


def _marker_text() -> str:
    if (STAGES / MARKER).is_file():  # a fork of a fork has the same requirements
        return (STAGES / MARKER).read_text(encoding="utf-8")
    lines = [
        f"# A fork of picoverl {__version__}. While this file is here, every picoverl command",
        "# that is typed in this folder, or below it, runs the code in this folder.",
        f"# To install what that code needs: pip install -r {MARKER}",
    ]
    try:
        requirements = importlib.metadata.requires("picoverl") or []
    except importlib.metadata.PackageNotFoundError:
        raise ConfigError(
            "picoverl is not installed, so a fork's requirements are unknown. "
            f"Run `pip install -e {STAGES}` first."
        ) from None
    for requirement in requirements:
        package, _, extra = requirement.partition("; extra == ")
        if not extra:
            lines.append(package)
        elif extra != '"dev"':
            lines.append(f"# {package}  # optional, for {extra}")
    return "\n".join(lines) + "\n"


def enter_fork(arguments: list[str]) -> None:
    """If the working folder is in a fork or a checkout, say so and make sure that its code runs.

    This replaces the process with the fork's own `picoverl` command, unless it is that already.
    """
    folder = _enclosing_trainer()
    if folder is None:
        return
    package = folder / "picoverl"
    is_marked = (folder / MARKER).is_file()
    if package.is_dir() and package.samefile(PACKAGE):
        if is_marked:
            notice(f"Running the fork in {folder}.")
        return

    has_package = (package / "__init__.py").is_file()
    if is_marked and not has_package:
        raise ConfigError(
            f"The fork in {folder} has lost its picoverl/ folder. Restore that, or run this "
            "command outside the fork."
        )
    if is_marked:
        _require_ownership(folder)
    if has_package and not _paths_of_others(folder):
        if not is_marked:  # a fork says so itself
            notice(f"Running the checkout in {folder}.")
        os.execv(sys.executable, [sys.executable, "-P", "-c", HANDOVER, str(folder), *arguments])
    if has_package:
        notice(
            f"warning: this command runs {PACKAGE}, and not another user's checkout in {folder}. "
            "To run that, type `python -m picoverl` in its folder."
        )
    elif arguments[0] not in ("fork", "-h", "--help"):  # these two are needed to upgrade
        raise ConfigError(
            f"{folder} is a fork of an earlier release: it has the stage files, but no picoverl/ "
            f"of its own, and it cannot run on picoverl {__version__}. Pin the release that made "
            "it (see CHANGELOG.md), or run `picoverl fork NEW_FOLDER` and move your edits there."
        )


def refuse_other_fork() -> None:
    """Raise if the working folder is in a fork that is not this code. A program cannot switch."""
    folder = _enclosing_trainer()
    if folder and (folder / MARKER).is_file() and folder.resolve() != STAGES.resolve():
        raise ConfigError(
            f"This program runs in the fork in {folder}, but has imported {PACKAGE}. Set "
            f"PYTHONPATH={folder} to use the fork, or run the program outside it."
        )


def _enclosing_trainer() -> Path | None:
    """Return the nearest folder, from the working one upwards, that holds a copy of the trainer."""
    try:
        start = Path.cwd()
    except FileNotFoundError:  # it has been deleted
        return None
    for folder in (start, *start.parents):
        if folder == PACKAGE / "stages":
            continue
        if os.path.isfile(folder / MARKER):
            return folder
        if all(os.path.isfile(folder / name) for name in STAGE_FILES):
            return folder
    return None


def _paths_of_others(folder: Path) -> list[Path]:
    """Return what another user may have left in a shared parent folder, such as /tmp."""
    paths = filter(os.path.lexists, (folder, folder / MARKER, folder / "picoverl"))
    return [path for path in paths if path.lstat().st_uid != os.geteuid()]


def _require_ownership(folder: Path) -> None:
    if paths := _paths_of_others(folder):
        raise ConfigError(
            f"{paths[0]} belongs to another user, so the fork in {folder} is not run for you. If "
            "you trust it, type `python -m picoverl` in that folder. Otherwise work outside it."
        )
