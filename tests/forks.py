"""Edits a copy of the seven files, as a researcher would, and trains on it."""

import contextlib
import re
import shutil
import sys

from harness import ROOT

STAGES = [path.stem for path in ROOT.glob("*.py")]


def edit_in_manual(heading):
    section = (ROOT / "docs/forking.md").read_text().partition(f"## {heading}\n")[2]
    return re.search(r"```diff\n(.*?)```", section, re.DOTALL)[1]


def copy(folder, *edits, source=ROOT):
    """An edit is a diff as the manual writes it, or (file, old text, new text)."""
    shutil.copytree(source / "configs", folder / "configs")
    for name in STAGES:
        shutil.copy(source / f"{name}.py", folder)
    for edit in edits:
        for name, old, new in _hunks(edit) if isinstance(edit, str) else [edit]:
            text = (folder / name).read_text()
            assert text.count(old) == 1, f"{name} has {text.count(old)} times:\n{old}"
            (folder / name).write_text(text.replace(old, new))
    return folder


def _hunks(diff):
    for hunk in re.split("^--- ", diff, flags=re.MULTILINE)[1:]:
        name, *lines = hunk.splitlines(keepends=True)
        old, new = ("".join(x[1:] for x in lines if x[0] in signs) for signs in (" -", " +"))
        yield name.strip(), old, new


@contextlib.contextmanager
def imported(folder):
    """Inside, `import algos` and the like give the fork's files."""
    ours = {name: sys.modules.pop(name) for name in STAGES if name in sys.modules}
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        for name in STAGES:
            sys.modules.pop(name, None)
        sys.modules.update(ours)
