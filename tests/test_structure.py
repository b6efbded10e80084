"""The layout: the order of the packages, their types, and the size of the seven files."""

import ast
import inspect
import re
import sys
import tomllib

import harness
import pytest
from harness import ROOT

from picoverl import _compat

ORDER = re.findall(r"^\| `(\w+)/` \|", (ROOT / "docs/design.md").read_text(), re.MULTILINE)
STAGES = {path.stem: path for path in ROOT.glob("*.py")}
PLUMBING = sorted(ROOT.glob("picoverl/**/*.py"))


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def place(package):
    return ORDER.index(package) if package in ORDER else -1


def test_a_package_imports_only_from_those_above_it():
    packages = {path.parent.name for path in PLUMBING} - {"picoverl"}
    assert set(ORDER) == packages
    shipped = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert {f"picoverl.{name}" for name in packages} < set(shipped)
    for path in PLUMBING:
        for first, *rest in imports_of(path):
            assert first not in STAGES, path
            if first == "picoverl" and path.name != "__main__.py":
                assert place(rest[0]) <= place(path.parent.name), (path, rest)


def test_nothing_of_ours_uses_an_old_path():
    for path in [*PLUMBING, *STAGES.values(), *ROOT.glob("benchmarks/*.py")]:
        used = {name[1] for name in imports_of(path) if name[0] == "picoverl"}
        assert not used & _compat.MOVED.keys(), path


def test_no_config_setup_or_batch_is_typed_any():
    for path in (path for path in PLUMBING if path.name != "_compat.py"):
        pattern = r"\b(?:config|cfg|setup|batch|plan|fsdp|trainer|prompt): Any\b"
        assert re.findall(pattern, path.read_text()) == [], path


def test_the_seven_files_do_not_grow():
    assert len(STAGES) == 7
    assert sum(len(path.read_text().splitlines()) for path in STAGES.values()) <= 3652


def test_the_loop_fits_on_a_screen():
    from train_ppo import Trainer

    assert (
        len((inspect.getsource(Trainer.sample) + inspect.getsource(Trainer.step)).split("\n")) < 35
    )


def test_every_method_links_its_paper():
    import algos

    for method in [*algos.ESTIMATORS.values(), *algos.LOSSES.values()]:
        assert re.search(r"https://arxiv.org/abs/\d{4}\.\d{5}", method.function.__doc__), method


@pytest.mark.slow
def test_the_first_releases_files_fit_the_protocols(tmp_path):
    """So the plumbing requires no field that they lack. Their old names are served untyped."""
    fork = ROOT / "tests/reference/fork_v1"
    for path in fork.glob("*.py"):
        (tmp_path / path.name).write_text(path.read_text().replace("picoverl.", "absent."))
    (tmp_path / "fits.py").write_text(
        "import config, data\nfrom picoverl import protocols\n"
        "def fits(a: config.Config, b: data.Batch) -> tuple[protocols.Config, protocols.Batch]:\n"
        "    return a, b\n"
    )
    (tmp_path / "picoverl").symlink_to(ROOT / "picoverl")
    options = ["--ignore-missing-imports", "--follow-imports=silent", "--cache-dir=/dev/null"]
    result = harness.execute(
        [sys.executable, "-m", "mypy", *options, "fits.py"], cwd=tmp_path, stages=tmp_path
    )
    assert result.returncode == 0, result.stdout
