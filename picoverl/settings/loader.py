"""Make a `Config` of a command line: merge the files, override, interpolate, and parse by type."""

from __future__ import annotations

import functools
import hashlib
import importlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from picoverl import user_code
from picoverl.compose import yaml_files
from picoverl.compose.composer import Assignment, Composer, Override, compose
from picoverl.compose.interpolate import escape, resolve
from picoverl.compose.search_path import search_path
from picoverl.compose.values import MISSING, Bare, dotted, leaves, plain
from picoverl.errors import ConfigError, Problems, did_you_mean, notice
from picoverl.settings import schema, secrets
from picoverl.settings.flags import Options, as_overrides, parse_command_line

if TYPE_CHECKING:
    from config import Config
    from picoverl.extensions.verl import Translator
    from picoverl.extensions.verl.merged import Outcome

Translate = Callable[[Assignment], Assignment | None]

_REFERENCED_KEY = re.compile(r"\$\{(?:oc\.select:)?(\w[\w.]*)")
# These take any text, so their type cannot show that a value is in verl's spelling.
_TEXT_THAT_VERL_SPELLS_OTHERWISE = (".optim.optimizer", ".filter_groups.metric")


@dataclass(frozen=True)
class Command:
    """A parsed command line."""

    config: Config
    check_only: bool
    given: list[str]  # the keys that the user set, in arguments or in files outside configs/
    device: str | None = None  # verl's trainer.device, if it was given
    sweep: tuple[Command, ...] = ()  # under --multirun, all the runs
    typed: tuple[str, ...] = ()  # the keys that arguments set
    # The keys that arguments or files outside configs/ set, even to their defaults.
    stated: frozenset[str] = frozenset()


class Loader:
    """Loads one command line.

    `base_configs` gets the tree of the user's settings, and names the files that lie under them.
    """

    def __init__(
        self,
        root: type[Config],
        config_dir: Path,
        base_configs: Callable[[dict[str, Any]], list[str]],
    ) -> None:
        self.root = root
        self.config_dir = config_dir
        self.base_configs = base_configs
        self.settings = schema.settings(root)
        self.folders: list[Path] = []
        # These exist only if something may be in verl's spelling.
        self.translator: Translator | None = None
        self.verl_outcome: Outcome | None = None

    def load(self, argv: Sequence[str], settings: Mapping[str, Any] | None = None) -> Command:
        """Parse `argv` and then `settings`. --help, --cfg and --explain print and exit."""
        options, overrides = self.read_arguments(argv, settings or {})
        self.folders = self.find_folders(options, overrides)
        composer, tree = self.compose(options, overrides, base_configs=[])
        # A base config must not fill in a ??? that the user was meant to fill in.
        is_complete = all(value != MISSING for _, value in leaves(tree))
        if is_complete and (base_configs := self.base_configs(tree)):
            composer, tree = self.compose(options, overrides, base_configs)
        device = None
        if self.verl_outcome:
            device = self.verl_outcome.device
            if refusals := self.verl_outcome.refusals:
                raise ConfigError(*refusals)
            for note in self.verl_outcome.notes:
                notice(note)
        if options.cfg and not options.resolve:
            _print_and_exit(yaml_files.dump(secrets.withhold(tree)))

        history = composer.history
        config = self.build(tree, history)
        if options.cfg:
            _print_and_exit(to_yaml(config))
        if options.explain:
            key = self.rename(options.explain.replace("-", "_"))
            _print_and_exit(self.explain(key, config, history))
        typed = tuple(assignment.key for assignment in history if not assignment.file)
        stated = frozenset(item.key for item in history if not item.is_from(self.config_dir))
        given = self.given_keys(history, config)
        return Command(config, options.check, given, device, typed=typed, stated=stated)

    def build(self, tree: dict[str, Any], history: list[Assignment]) -> Config:
        """Interpolate, and return a config that knows which values it must not write down."""
        problems = Problems()
        for key in secrets.withheld_keys(tree):
            problems.add(
                f"{key} holds a secret, which was not saved. Give it again, best from the "
                f"environment: '{key}=${{oc.env:NAME}}'."
            )
        problems.raise_if_any()
        resolved = resolve(tree)
        interpolations = secrets.interpolations_to_keep(tree)
        secrets.register(escape(resolved))
        parsed = self.parse(resolved, history, is_resolved=True)
        references = secrets.references(interpolations, parsed)
        return replace(schema.build(self.root, parsed), references=references)

    def read_arguments(
        self, argv: Sequence[str], settings: Mapping[str, Any]
    ) -> tuple[Options, list[Override]]:
        argv = list(argv)
        settings = _with_objects_as_paths(settings, self.settings)
        for option in ("config_path", "config_name"):
            if option in settings:
                argv.append(f"--{option}={settings.pop(option)}")
        options, overrides = parse_command_line(argv, self.defaults(), self.rename)
        if options.multirun:
            raise ConfigError("--multirun takes no value. Write it alone.")
        if options.resolve and not options.cfg:
            raise ConfigError("--resolve goes with --cfg job.")
        return options, overrides + as_overrides(settings)

    def defaults(self) -> Config:
        """Return the defaults that --help shows, in which a wired one is its interpolation."""
        wiring = Composer([self.config_dir])
        wiring.add("wiring")
        return schema.build(self.root, self.parse(wiring.tree, wiring.history, is_resolved=False))

    def find_folders(self, options: Options, overrides: list[Override]) -> list[Path]:
        """Return the folders in which a file is looked for, in order."""
        ours = [self.config_dir, self.config_dir / "verl"]
        if not options.config_path:
            return ours
        folder = Path(options.config_path).expanduser()
        if folder.is_dir():
            root_file = folder / f"{options.config_name.removesuffix('.yaml')}.yaml"
            return [folder, *search_path(root_file, overrides), *ours]
        if folder == Path("config"):  # verl's scripts say this for the folder inside verl
            return ours
        raise ConfigError(f"--config-path: there is no folder {options.config_path}.")

    def compose(
        self, options: Options, overrides: list[Override], base_configs: list[str]
    ) -> tuple[Composer, dict[str, Any]]:
        """Merge the files and the overrides. Return the composer, and its parsed tree."""
        problems = Problems()
        for override in overrides:  # for model_engine=fsdp, the composer would only find no file
            if advice := self.advice(override.key, override.value):
                problems.add(f"{override.where}: {advice}")
        problems.raise_if_any()

        def merged(translate: Translate, base_configs: list[str]) -> Composer:
            composer = Composer([self.config_dir], False, translate, self.may_be_absent)
            for name in ["wiring", *base_configs]:
                composer.add(name)
            composer.folders = self.folders
            composer.add(options.config_name, overrides)
            return composer

        if not self.translator:
            assignments: list[Assignment] = []
            composer = merged(functools.partial(self.survey, assignments), base_configs)
            if any(map(self.may_be_verls, assignments)) and (verl := _verl_extension()):
                self.translator = verl.Translator(self.settings, assignments, self.config_dir)
        if self.translator:
            base_configs = [*base_configs, *self.translator.base_configs]
            composer = merged(self.translator.translate, base_configs)
            self.verl_outcome = self.translator.finish(composer)

        try:
            return composer, self.parse(composer.tree, composer.history, is_resolved=False)
        except ConfigError as error:
            refusals = self.verl_outcome.refusals if self.verl_outcome else []
            raise ConfigError(*refusals, *error.args) from None

    def parse(
        self, tree: dict[str, Any], history: list[Assignment], is_resolved: bool
    ) -> dict[str, Any]:
        """Return a complete tree of plain values, with the dataclasses' defaults in the gaps.

        This runs before interpolation too, so that `${name}` gets `0123` as it was typed.
        """
        problems = Problems()
        last_source = {}
        for assignment in history:
            last_source[assignment.key] = f"{assignment.key} ({assignment.where})"
            if problem := self.key_problem(assignment):
                problems.add(f"{last_source[assignment.key]}: {problem}")
        parsed: dict[str, Any] = {}
        for key, setting in self.settings.items():
            value = _get(tree, key, schema.to_tree(setting.default))
            try:
                if not is_resolved and schema.is_pending(value):
                    _set(parsed, key, plain(value))
                elif plain(value) == MISSING:
                    raise ValueError(f"it is still {MISSING}. Give it a value.")
                elif missing := _missing_item(value):
                    raise ValueError(f"{key}.{missing} is still {MISSING}. Give it a value.")
                else:
                    _set(parsed, key, schema.parse(value, setting.kind))
            except ValueError as error:
                problem = self.advice(key, value) or str(error)
                if isinstance(plain(value), str):  # it may be a mistyped dict that holds a secret
                    problem = problem.replace(plain(value), secrets.shorten(plain(value)))
                problems.add(f"{last_source.get(key, key)}: {problem}")
        problems.raise_if_any()
        return parsed

    def key_problem(self, assignment: Assignment) -> str | None:
        """Return what is wrong with an assignment's key, if anything is."""
        key = assignment.key
        name = key.rpartition(".")[2]
        if name == "_target_":
            return "_target_ keys are not needed here, and no class is built from one. Delete it."
        if key in self.settings:
            if len(assignment.keys) <= key.count("."):
                return "in a file, nest the parts of a key instead of joining them by dots."
            return None
        if assignment.file and os.path.isdir(self.config_dir / key):
            return f"this is a group. Choose it under defaults, as `override {key}: ...`."
        if owner := self.setting_that_holds(key):
            is_list_item = owner.accepts(tuple) and name.isdecimal()
            if is_list_item or owner.accepts(dict):
                return None
        for inner_key in self.settings:
            if inner_key.startswith(f"{key}."):
                if assignment.value in (None, {}):  # deleted, or empty
                    return None
                return f"this is a section. Set a key in it, such as {inner_key}, or drop it."
        return self.no_such_setting(key)

    def setting_that_holds(self, key: str) -> schema.Setting | None:
        """Return the setting with this key, or the dict or list of which the key names an item."""
        while key and key not in self.settings:
            key = key.rpartition(".")[0]
        return self.settings.get(key)

    def no_such_setting(self, key: str) -> str:
        candidates = [known for known in self.settings if key.endswith(f".{known}")]
        hint = did_you_mean(key, candidates or [*self.settings, *schema.settings(Options)])
        return "no such setting." + (hint or " --help lists them all.")

    def given_keys(self, history: list[Assignment], config: Config) -> list[str]:
        """Return the keys that the user chose to set, in order."""
        # A saved config.yaml restates every default and every wired value. Those are no choice.
        restated = set()
        for key, value in schema.values(config).items():
            if value == self.settings[key].default:
                restated.add(key)
        keys = []
        for assignment in history:
            key, file = assignment.key, assignment.file
            if file == self.config_dir / "wiring.yaml":  # it is always merged first
                restated.add(key)
            if self.translator and self.translator.only_restates(assignment):
                continue
            if not file or not (file.is_relative_to(self.config_dir) or key in restated):
                keys.append(key)
        return list(dict.fromkeys(keys))

    def explain(self, key: str, config: Config, history: list[Assignment]) -> str:
        """Return the answer to --explain."""
        setting = self.setting_that_holds(key)
        if setting is None:
            raise ConfigError(f"--explain {key}: {self.no_such_setting(key)}")
        value = secrets.safe_settings(config)[setting.key]
        lines = [f"{setting.key} = {_show(value)}", f"  {setting.help}", ""]
        lines.append("Set by, first to last:")
        if setting.default != MISSING:
            lines.append(f"  the default: {_show(setting.default)}")
        for assignment in history:
            if self.setting_that_holds(assignment.key) is not setting:
                continue
            where, shown = assignment.where, _show(assignment.value)
            if (safe := secrets.withhold(assignment.value, assignment.keys)) != plain(
                assignment.value
            ):
                shown = _show(safe)
            if not assignment.file:
                where = f"the argument {where}"
            if assignment.value is None:
                shown = "deleted"
            elif "${" in str(assignment.value):
                shown += " (an interpolation)"
            lines.append(f"  {where}: {shown}")
        return "\n".join(lines) + "\n"

    # verl's spellings

    def survey(self, assignments: list[Assignment], assignment: Assignment) -> Assignment | None:
        """Record an assignment, and drop it if it must wait for the translator."""
        secrets.register(assignment.value, assignment.keys)  # before any message can quote it
        assignments.append(assignment)
        if self.may_be_verls(assignment) and _verl_extension():
            return None
        return assignment

    def may_be_verls(self, assignment: Assignment) -> bool:
        key, value = assignment.key, assignment.value
        references = _REFERENCED_KEY.findall(str(plain(value)))
        if not self.settings.keys() >= {key, *references}:
            return True
        if isinstance(plain(value), str) and schema.is_pending(value):
            return False
        if key.endswith(_TEXT_THAT_VERL_SPELLS_OTHERWISE):
            return bool(plain(value) != self.settings[key].default)
        return not self.settings[key].allows(value)

    def may_be_absent(self, file_name: str) -> bool:
        verl = _verl_extension()
        return bool(verl and verl.is_file_of_defaults(file_name))

    def rename(self, key: str) -> str:
        """Return our name for a key that may be verl's."""
        if self.translator:
            return self.translator.rename(key)
        if key not in self.settings and (verl := _verl_extension()):
            return str(verl.our_name(key, self.settings))
        return key

    def advice(self, key: str, value: Any) -> str | None:
        """Return what to use in place of a value that verl has and this setting lacks."""
        if key not in self.settings or schema.is_pending(value):
            return None
        if not self.settings[key].allows(value) and (verl := _verl_extension()):
            return verl.advice(key, value)
        return None


def _verl_extension() -> ModuleType | None:
    """Return the extension that knows verl's spellings, or None if it was deleted."""
    with suppress(ModuleNotFoundError):
        return importlib.import_module("picoverl.extensions.verl")
    return None


def fill_wired(config: Config, config_dir: Path) -> None:
    """Give each setting or section that is still `???` its value from wiring.yaml.

    This is for a `Config` that is made in Python. One that `Loader` makes is already complete.
    """
    unset_sections = {name for name, section in vars(config).items() if section == MISSING}
    values = schema.values(config)
    if not unset_sections and MISSING not in values.values():
        return
    tree: dict[str, Any] = {}
    for key, value in values.items():
        _set(tree, key, escape(schema.to_tree(value)))
    to_rebuild = set(unset_sections)
    for keys, interpolation in leaves(compose(config_dir, "wiring")):
        key = dotted(keys)
        if key in values and (values[key] == MISSING or keys[0] in unset_sections):
            _set(tree, key, interpolation)
            to_rebuild.add(keys[0])
    tree = resolve(tree)
    kinds = schema.field_types(type(config))
    for name in to_rebuild:  # the dataclass is frozen
        object.__setattr__(config, name, schema.build_field(kinds[name], tree[name]))


def to_yaml(config: Config) -> str:
    """Return YAML without secrets. Once it is given those, it loads back as an equal config."""
    return yaml_files.dump(secrets.safe_tree(config))


def _with_objects_as_paths(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """Replace rows, functions and classes with made-up paths, under which `user_code` has them."""
    result: dict[str, Any] = {}
    for key, value in settings.items():
        is_list = isinstance(value, list | tuple) and len(value) > 0
        if is_list and key.endswith("_files") and all(isinstance(row, dict) for row in value):
            # The path is a hash of the rows, so that a resumed run notices if they change.
            digest = hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
            result[key] = f"python:rows-{digest}"
            user_code.IN_MEMORY[result[key]] = value
        elif callable(value) or (is_list and all(map(callable, value))):
            if f"{key}.path" not in known or f"{key}.name" not in known:
                raise ConfigError(f"{key}: only a section with a path and a name takes an object.")
            module = ModuleType(key)
            if is_list:
                result[f"{key}.name"] = _add_to_module(module, value)
            else:
                result[f"{key}.name"] = _add_to_module(module, [value])[0]
            result[f"{key}.path"] = _path_for(module)
        else:
            result[key] = value
    return result


def _path_for(module: ModuleType) -> str:
    """Register a module. The same objects keep their path, so a repeated call is the same run."""
    for path, known in user_code.IN_MEMORY.items():
        if isinstance(known, ModuleType) and vars(known) == vars(module):
            return path
    path = f"python:{module.__name__}-{len(user_code.IN_MEMORY)}"
    user_code.IN_MEMORY[path] = module
    return path


def _add_to_module(module: ModuleType, objects: Sequence[Any]) -> list[str]:
    """Set each object as an attribute of the module, and return their names."""
    names: list[str] = []
    for item in objects:
        name = getattr(item, "__name__", type(item).__name__)
        if name in names:  # two lambdas, for example
            name = f"{name}_{len(names)}"
        setattr(module, name, item)
        names.append(name)
    return names


def _missing_item(value: Any) -> str | None:
    """Return the key of an item of a dict setting that is still `???`."""
    if isinstance(value, dict):
        for keys, item in leaves(value):
            if plain(item) == MISSING:
                return dotted(keys)
    return None


def _get(tree: Any, key: str, default: Any) -> Any:
    for name in key.split("."):
        if not isinstance(tree, dict) or name not in tree:
            return default
        tree = tree[name]
    return tree


def _set(tree: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        tree = tree.setdefault(section, {})
    tree[name] = value


def _show(value: Any) -> str:
    if isinstance(value, Bare):
        return value.text
    return str(plain(schema.to_tree(value)))


def _print_and_exit(text: str) -> NoReturn:
    if os.environ.get("RANK", "0") == "0":
        print(text, end="")
    raise SystemExit(0)
