"""Edit a copy of the stage files, as a researcher would, and import it."""

import contextlib
import re
import shutil
import sys

from harness import ROOT

from picoverl.cli.fork import STAGE_FILES
from picoverl.cli.in_python import swap_modules


def edit_in_manual(heading):
    """Return the diff under this heading of docs/forking.md."""
    section = (ROOT / "docs/forking.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```diff\n(.*?)```", section, re.DOTALL)[1]


def copy(folder, *edits):
    """Copy the stage files and configs/, but not the package, and apply these edits."""
    shutil.copytree(ROOT / "configs", folder / "configs")
    for name in STAGE_FILES:
        shutil.copy(ROOT / name, folder)
    apply(folder, *edits)
    return folder


def apply(folder, *edits):
    """Apply each edit, which is a diff as the manual writes it, or (file, old text, new text)."""
    for edit in edits:
        replacements = _hunks(edit) if isinstance(edit, str) else [edit]
        for name, old, new in replacements:
            text = (folder / name).read_text()
            assert text.count(old) == 1, f"{name} has this {text.count(old)} times:\n{old}"
            (folder / name).write_text(text.replace(old, new))


def _hunks(diff):
    for hunk in re.split("^--- ", diff, flags=re.MULTILINE)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] in " -")
        new = "".join(line[1:] for line in lines if line[0] in " +")
        yield name.strip(), old, new


@contextlib.contextmanager
def imported(folder):
    """Make `import algos` and the like give this folder's files, inside the block."""
    originals = swap_modules({})
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        swap_modules(originals)
