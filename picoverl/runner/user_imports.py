"""Lets users' code import its own project, from the working directory or from beside its file.

A project may have modules with the names of the stage files, such as `config` or `data`. Those
names are taken in `sys.modules`. So the project's modules are loaded under their folder's path,
and the import statements of the project's files are led there.
"""

import ast
import builtins
import importlib.machinery
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

STAGE_MODULES = ("train_ppo", "config", "data", "rollout", "rewards", "algos", "workers")
PACKAGE = Path(__file__).resolve().parents[1]

_folders: list[Path] = []  # the projects' folders, in the order in which they are searched
_plain_import = builtins.__import__


def add_folders(file: Path | None = None) -> None:
    """Make the working directory importable, as `python -m` does, and then this file's folder."""
    add_folder(Path.cwd())
    if file is None:
        return
    add_folder(file.parent)
    # Python prefers reward/reward.py to the folder reward/, unless that has an __init__.py.
    if file.parent.parent == Path.cwd() and file.with_stem(file.parent.name).is_file():
        spec = PathFinder.find_spec(file.parent.name, [str(Path.cwd())])
        if spec and not spec.loader and spec.name not in STAGE_MODULES:
            sys.modules.setdefault(spec.name, importlib.util.module_from_spec(spec))


def add_folder(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that it hides no installed library
    if folder in _folders or _is_a_trainer(folder):
        return
    _folders.append(folder)
    if any(next(folder.glob(f"{name}*"), None) for name in STAGE_MODULES):
        builtins.__import__ = _import


def _is_a_trainer(folder: Path) -> bool:
    """Return whether the folder holds stage files, as a checkout or a fork of picoverl does."""
    return (folder / "picoverl" / "user_code.py").is_file()


# Modules with the names of stage files


def full_name(name: str, fromlist: Sequence[str] = ()) -> str:
    """Return the name under which the module is loaded that a project means by `name`."""
    top = name.partition(".")[0]
    if top not in STAGE_MODULES:
        return name
    stage_file = getattr(sys.modules.get(top), "__file__", None)
    # A folder without __init__.py, such as data/, counts only if it has what is asked for.
    candidates = [top, name, *(f"{name}.{member}" for member in fromlist)]
    for folder in _folders:
        if stage_file and Path(stage_file).resolve().parent == folder:
            break  # it is an edited copy of the stage file, and the run uses it
        if any(_file_of(candidate, folder) for candidate in candidates):
            return f"{name_by_path(folder)}.{name}"
    return name


def _file_of(name: str, folder: Path) -> Path | None:
    path = folder.joinpath(*name.split("."))
    return next(filter(Path.is_file, [path / "__init__.py", Path(f"{path}.py")]), None)


def _import(
    name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
) -> Any:
    """Stand in for `__import__`, with its signature."""
    top = name.partition(".")[0]
    if level or top not in STAGE_MODULES or not _means_its_own(top, globals or {}):
        return _plain_import(name, globals, locals, fromlist, level)
    own_name = full_name(name, fromlist or ())
    module = _plain_import(own_name, globals, locals, fromlist, level)
    if fromlist:
        return module
    return sys.modules[own_name.removesuffix(name) + top]  # `import a.b` binds a


def _means_its_own(top: str, importer: dict[str, Any]) -> bool:
    """Return whether the module with these globals is a project's, and so prefers its `top`."""
    file = Path(importer.get("__file__") or "/").resolve()
    if file.stem == top:  # a rewards.py that imports `rewards` does not mean itself
        return False
    for folder in file.parents:  # a project may hold a trainer, or be inside one
        if folder == PACKAGE or _is_a_trainer(folder):
            return False
        if folder in _folders:
            return True
    return False


# Modules that are named by their paths


def name_by_path(path: Path) -> str:
    """Return a name by which any process can import this file or folder."""
    return f"{__name__}.{quote(str(path)).replace('.', '%2E')}"


def file_spec(name: str, file: str) -> ModuleSpec:
    spec = ModuleSpec(name, importlib.machinery.SourceFileLoader(name, file), origin=file)
    spec.has_location = True
    return spec


class _Finder:
    """Finds the modules that `name_by_path` has named, as if in this package, and verl's."""

    def find_spec(self, name: str, path: Any = None, *_: Any) -> ModuleSpec | None:
        if name.partition(".")[0] == "verl":
            from picoverl.extensions import verl_imports

            return verl_imports.find_spec(name, path)

        package, _dot, quoted_path = name.rpartition(".")
        if package != __name__ or not quoted_path.startswith("/"):
            return None
        location = unquote(quoted_path)
        if not Path(location).is_dir():
            return file_spec(name, location)
        spec = ModuleSpec(name, None, is_package=True)
        spec.submodule_search_locations = [location]
        return spec


__path__: list[str] = []
sys.meta_path.insert(0, _Finder())


# Imports that have not run yet


def imported_names(file: Path) -> set[str]:
    """Return what a file imports, also inside functions and through its project's other files."""
    names: set[str] = set()
    files = [file]
    for current in files:  # the list grows meanwhile
        with suppress(SyntaxError, ValueError, OSError):  # importing the file will report it
            for name in set(_imports_in(ast.parse(current.read_bytes()))) - names:
                names.add(name)
                files += filter(None, [_file_of(name, folder) for folder in _folders])
    return names


def _imports_in(node: ast.AST) -> Iterator[str]:
    """Yield the names that this code imports, except where it may do without them."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
        yield node.module
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif not (isinstance(node, ast.Try) and any(map(_catches_import_errors, node.handlers))):
        for child in ast.iter_child_nodes(node):
            yield from _imports_in(child)


def _catches_import_errors(handler: ast.ExceptHandler) -> bool:
    """Return whether it names them. `except Exception: return 0` is no way to do without."""
    caught = ast.unparse(handler.type) if handler.type else ""
    return "ImportError" in caught or "ModuleNotFoundError" in caught
