"""From a command line to a config dataclass: merge, override, interpolate, parse by type."""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, TypeVar, get_type_hints

from picoverl.compose import yaml_files
from picoverl.compose.composer import Assignment, Composer, Override, compose
from picoverl.compose.interpolate import escape, resolve
from picoverl.compose.values import MISSING, Bare, dotted, leaves, plain
from picoverl.errors import ConfigError, Problems, did_you_mean, notice
from picoverl.settings import schema
from picoverl.extensions import verl
from picoverl.settings.flags import Options, as_overrides, combinations, parse_command_line

import hashlib
import json
from collections.abc import Collection, Mapping
from types import ModuleType
from typing import Any

from picoverl import user_code
from picoverl.errors import ConfigError
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from config import Config



@dataclass(frozen=True)
class Command:
    config: Config
    check_only: bool
    given: list[str]  # the keys that the user set, rather than our own files
    device: str | None = None  # verl's trainer.device, if it was given
    sweep: tuple[Command, ...] = ()  # under --multirun, all the runs
    typed: tuple[str, ...] = ()  # those of `given` that are from no file


@dataclass(frozen=True)
class Loader:
    """`base_configs` names files to put under the root file, given what is set so far."""

    root: type[Config]
    config_dir: Path
    base_configs: Callable[[dict[str, Any]], list[str]]

    def load_sweep(
        self, argv: Sequence[str], settle: Callable[[Command], Command]
    ) -> Command:
        """As `load`, and with --multirun. `settle` makes any last changes to each run."""
        lines = combinations(argv, self.defaults())
        if lines is None or {"-h", "--help"} & {*argv}:
            return settle(self.load(argv))
        commands = tuple(settle(self.load(line)) for line in lines)
        return replace(commands[0], sweep=commands)

    def defaults(self) -> Config:
        wiring = Composer([self.config_dir])
        wiring.add("wiring")
        return schema.build(self.root, self.parse(wiring.tree, wiring.history, pending_ok=True))

    def load(self, argv: Sequence[str], settings: Mapping[str, Any] | None = None) -> Command:
        """Parse a command line. --help, --cfg and --explain print their answer and exit.

        `settings` are by dotted key, and come last.
        """
        given = as_paths(settings or {}, schema.settings(self.root))
        argv = [
            *argv,
            *(f"--{k}={given.pop(k)}" for k in ("config_path", "config_name") if k in given),
        ]
        description = inspect.getdoc(self.root) or ""
        options, overrides = parse_command_line(argv, self.defaults(), description)
        overrides += as_overrides(given)
        if options.multirun:
            raise ConfigError("--multirun is only for train_ppo.py, of a release that has sweeps.")
        if options.resolve and not options.cfg:
            raise ConfigError("--resolve goes with --cfg job.")

        translator = verl.Translator(schema.settings(self.root))
        composer, tree = self.compose(options, overrides, [], translator)
        is_filled = all(x != MISSING for _, x in leaves(tree))  # a base config must not fill it
        if is_filled and (bases := self.base_configs(tree)):
            composer, tree = self.compose(options, overrides, bases, translator)
        if translator.not_needed:
            notice(f"note: accepted, and not needed here: {', '.join(translator.not_needed)}.")
        if options.cfg and not options.resolve:
            _answer(yaml_files.dump(tree))
        resolved = self.parse(resolve(tree), composer.history, pending_ok=False)
        config = schema.build(self.root, resolved)
        if options.cfg:
            _answer(to_yaml(config))
        if options.explain:
            key = translator.own_name(options.explain.replace("-", "_"))
            _answer(self.explain(key, config, composer.history))
        typed = tuple(step.key for step in composer.history if not step.file)
        keys = self.given(composer.history, config)
        return Command(config, options.check, keys, translator.device, typed=typed)

    def compose(
        self,
        options: Options,
        overrides: list[Override],
        base_configs: list[str],
        translator: verl.Translator,
    ) -> tuple[Composer, dict[str, Any]]:
        folders = [self.config_dir]
        if options.config_path:
            folders.insert(0, Path(options.config_path).expanduser())
            if not folders[0].is_dir():
                raise ConfigError(f"--config-path: there is no folder {options.config_path}.")
        problems = Problems()
        for override in overrides:  # a refused group option would only be "not found"
            if advice := translator.advice(override.key, override.value):
                problems.add(f"{override.where}: {advice}")
        problems.raise_if_any()

        composer = Composer([self.config_dir], strict=False, translate=translator)
        for name in ["wiring", *base_configs]:
            composer.add(name)
        composer.folders = folders
        composer.add(options.config_name, overrides)
        with translator.problems.collect():
            tree = self.parse(composer.tree, composer.history, pending_ok=True)
        translator.problems.raise_if_any()
        return composer, tree

    def parse(
        self, tree: dict[str, Any], history: list[Assignment], pending_ok: bool
    ) -> dict[str, Any]:
        """A complete tree of plain values, with the dataclasses' defaults in the gaps.

        This runs before interpolation too, so that `${name}` takes `0123` as typed.
        """
        settings = schema.settings(self.root)
        problems = Problems()
        for assignment in history:
            problems.add(*self.key_problems(assignment, settings))
        parsed: dict[str, Any] = {}
        for key, setting in settings.items():
            *sections, name = key.split(".")
            source, target = tree, parsed
            for section in sections:
                source = source[section] if isinstance(source.get(section), dict) else {}
                target = target.setdefault(section, {})
            value = source.get(name, schema.to_tree(setting.default))
            try:
                if pending_ok and schema.is_pending(value):
                    target[name] = plain(value)
                elif plain(value) == MISSING:
                    raise ValueError(f"it is still {MISSING}. Give it a value.")
                else:
                    target[name] = schema.parse(value, setting.kind)
            except ValueError as error:
                places = [f" ({each.where})" for each in history if each.key == key]
                advice = verl.ADVICE.get(f"{key}={plain(value)}", error)
                problems.add(f"{key}{''.join(places[-1:])}: {advice}")
        problems.raise_if_any()
        return parsed

    def key_problems(self, step: Assignment, settings: dict[str, schema.Setting]) -> list[str]:
        key, where = step.key, f"{step.key} ({step.where})"
        name = "." + key.rpartition(".")[2]
        if name == "._target_":
            return [f"{where}: _target_ keys are not needed here. Delete it."]
        if key in settings and len(step.keys) <= key.count("."):
            return [f"{where}: in a file, nest the parts of a key instead of joining them by dots."]
        if key in settings:
            return []
        if step.file and os.path.isdir(self.config_dir / key):
            return [
                f"{where}: this is a group. Choose it under defaults, as `override {key}: ...`."
            ]
        if parent := next((each for each in settings if key.startswith(each + ".")), None):
            is_item = settings[parent].accepts(tuple) and name[1:].isdecimal()
            if settings[parent].is_open or is_item:
                return []
        if inner := [each for each in settings if each.startswith(key + ".")]:
            if step.value in (None, {}):  # deleted, or empty
                return []
            return [f"{where}: this is a section. Set a key in it, such as {inner[0]}, or drop it."]
        return [f"{where}: no such setting.{_nearest(key, settings)}"]

    def given(self, history: list[Assignment], config: Config) -> list[str]:
        defaults, final = schema.settings(self.root), schema.settings(config)
        # A saved config.yaml restates every default and every wired value.
        restated = {key for key in final if final[key].default == defaults[key].default}
        restated |= {step.key for step in history if step.file == self.config_dir / "wiring.yaml"}
        keys = [
            step.key
            for step in history
            if not (
                step.file and (step.file.is_relative_to(self.config_dir) or step.key in restated)
            )
        ]
        return list(dict.fromkeys(keys))

    def explain(self, key: str, config: Config, history: list[Assignment]) -> str:
        defaults, final = schema.settings(self.root), schema.settings(config)
        owner = next((each for each in final if f"{key}.".startswith(f"{each}.")), None)
        if owner is None:
            raise ConfigError(f"--explain {key}: no such setting.{_nearest(key, final)}")
        lines = [f"{owner} = {_show(final[owner].default)}", f"  {final[owner].help}", ""]
        lines.append("Set by, first to last:")
        if defaults[owner].default != MISSING:
            lines.append(f"  the default: {_show(defaults[owner].default)}")
        for step in history:
            if f"{step.key}.".startswith(f"{owner}."):
                where = step.where if step.file else f"the argument {step.where}"
                note = " (an interpolation)" if "${" in _show(step.value) else ""
                value = "deleted" if step.value is None else _show(step.value)
                lines.append(f"  {where}: {value}{note}")
        return "\n".join(lines) + "\n"


def fill_wired(config: Config, config_dir: Path) -> None:
    """For `__post_init__`: what is still `???` follows wiring.yaml, as does a section that is."""
    cls, unset = type(config), {name for name, x in vars(config).items() if x == MISSING}
    settings = schema.settings(config)
    if not unset and all(each.default != MISSING for each in settings.values()):
        return
    tree: dict[str, Any] = {}
    wiring = {dotted(keys): value for keys, value in leaves(compose(config_dir, "wiring"))}
    filled = [
        key
        for key in wiring.keys() & settings.keys()
        if settings[key].default == MISSING or key.partition(".")[0] in unset
    ]
    for key, setting in settings.items():
        *sections, name = key.split(".")
        parent = functools.reduce(
            lambda node, section: node.setdefault(section, {}), sections, tree
        )
        parent[name] = wiring[key] if key in filled else escape(schema.to_tree(setting.default))
    tree, kinds = resolve(tree), get_type_hints(cls)
    for name in {key.partition(".")[0] for key in filled} | unset:
        object.__setattr__(config, name, schema.build_field(kinds[name], tree[name]))


def to_yaml(config: Config) -> str:
    """YAML that loads back as an equal config."""
    return yaml_files.dump(escape(schema.to_tree(config)))


def _nearest(key: str, settings: Mapping[str, schema.Setting]) -> str:
    same_ending = [each for each in settings if key.endswith("." + each)]
    known = [*settings, *schema.settings(Options())]
    return did_you_mean(key, same_ending or known) or " --help lists them all."


def _show(value: Any) -> str:
    return value.text if isinstance(value, Bare) else str(plain(schema.to_tree(value)))


def _answer(text: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, end="")
    raise SystemExit(0)




def as_paths(settings: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The same settings, with each object put aside under a made-up path."""
    found: dict[str, Any] = {}
    for key, value in settings.items():
        is_list = isinstance(value, list | tuple) and len(value) > 0
        if is_list and key.endswith("_files") and all(isinstance(row, dict) for row in value):
            # By its content, so that a resumed run notices other rows.
            digest = hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]
            found[key] = f"python:rows-{digest}"
            user_code.IN_MEMORY[found[key]] = value
        elif callable(value) or (is_list and all(map(callable, value))):
            if not (f"{key}.path" in known and f"{key}.name" in known):
                raise ConfigError(f"{key}: only a section with a path and a name takes an object.")
            module, names = ModuleType(key), list[str]()
            for each in value if is_list else [value]:
                name = getattr(each, "__name__", type(each).__name__)
                names.append(f"{name}_{len(names)}" if name in names else name)
                setattr(module, names[-1], each)
            found[f"{key}.path"] = path = f"python:{key}-{len(user_code.IN_MEMORY)}"
            found[f"{key}.name"] = names if is_list else names[0]
            user_code.IN_MEMORY[path] = module
        else:
            found[key] = value
    return found
