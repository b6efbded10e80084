"""Keeps the import paths and names of earlier releases working. Nothing else needs reading here.

An old path gives the very module that the new one does. Old names are added to a module as soon
as it has been imported, so they also hold for objects that reach a program some other way.
"""

import functools
import importlib
import importlib.abc
import importlib.machinery
import inspect
import operator
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Names = dict[str, Any]  # a module's globals

MOVED = {
    "interpolate": "compose.interpolate",
    "values": "compose.values",
    "yaml_files": "compose.yaml_files",
    "schema": "settings.schema",
    "loader": "settings.loader",
    "flags": "settings.flags",
    "verl": "settings.verl",
    "unused": "settings.unused",
    "tables": "prompts.tables",
    "tasks": "prompts.tasks",
    "tokens": "prompts.tokens",
    "prompt_cache": "prompts.cache",
    "weight_files": "models.weight_files",
    "lora": "models.lora",
    "sharding": "models.sharding",
    "offload": "models.offload",
    "packing": "forward.packing",
    "attention": "forward.attention",
    "head": "forward.head",
    "sequence_parallel": "forward.sequence_parallel",
    "cpu": "forward.cpu",
    "decoding": "engines.decoding",
    "vllm_setup": "engines.vllm_setup",
    "vllm_cpu_kernels": "engines.vllm_cpu_kernels",
    "counterpart": "multi_turn.interaction",
    "tools": "multi_turn.tools",
    "chat": "multi_turn.chat",
    "calls": "multi_turn.threads",
    "pool": "subprocesses.pool",
    "reward_model": "scoring.reward_model",
    "summaries": "metrics.summaries",
    "validation": "metrics.validation",
    "console": "metrics.console",
    "loggers": "metrics.loggers",
    "health": "metrics.health",
    "perf": "metrics.perf",
    "out_of_memory": "metrics.out_of_memory",
    "run_folder": "run.folder",
    "checkpoints": "run.checkpoints",
    "monitor": "run.monitor",
    "describe": "run.describe",
    "memory": "run.memory",
    "report": "cli.report",
    "export": "cli.export",
    "selfcheck": "cli.selfcheck",
}
# Modules that became packages, and where in those their names now are.
SPLIT = {
    "compose": ["composer"],
    "models": ["source", "roles"],
    "forward": ["model"],
    "cli": ["commands"],
}


def _module(path: str) -> Any:
    return importlib.import_module(f"picoverl.{path}")


def install(package: Names) -> None:
    def old_module(name: str) -> ModuleType:
        if name not in MOVED:
            raise AttributeError(f"module 'picoverl' has no attribute {name!r}")
        return _module(MOVED[name])

    package["__getattr__"] = old_module
    sys.meta_path.insert(0, _Finder())


class _Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, fullname: str, path: Any, target: Any = None) -> Any:
        package, _, name = fullname.partition(".")
        if package != "picoverl":
            return None
        if name in MOVED:
            return importlib.machinery.ModuleSpec(fullname, _Alias())
        if name not in SPLIT and name not in _ADDERS:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(fullname, path)
        if spec:
            execute = spec.loader.exec_module

            def with_old_names(module: ModuleType) -> None:
                execute(module)
                add_old_names(name, vars(module))

            spec.loader.exec_module = with_old_names
        return spec


class _Alias(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _module(MOVED[module.__name__.partition(".")[2]])


def add_old_names(name: str, names: Names) -> None:
    """A stage file calls this itself, with the name that it has in the project."""
    if name in SPLIT:
        names["__getattr__"] = functools.partial(_from_the_parts, name)
    else:
        _ADDERS[name](names)


def _from_the_parts(package: str, name: str) -> Any:
    is_submodule = importlib.machinery.PathFinder.find_spec(name, _module(package).__path__)
    if name == "__all__":
        return [
            key
            for part in SPLIT[package]
            for key in vars(_module(f"{package}.{part}"))
            if key[0] != "_"
        ]
    for part in () if is_submodule or name.startswith("__") else SPLIT[package]:
        if hasattr(module := _module(f"{package}.{part}"), name):
            return getattr(module, name)
    raise AttributeError(f"module 'picoverl.{package}' has no attribute {name!r}")


def interaction_of(setup: object) -> Any:
    """An old fork's `Setup` has another name for it."""
    return getattr(setup, "interaction", None) or getattr(setup, "counterpart", None)


# Ways to keep a name. A fork may have deleted what it stood for, and then nothing happens.


def _alias(names: Names, **old_to_new: str) -> None:
    for old, new in old_to_new.items():
        if new in names:
            names.setdefault(old, names[new])


def _add(cls: Any, **members: Any) -> None:
    for name, member in members.items():
        if cls and not hasattr(cls, name):
            setattr(cls, name, member)


def _attribute(new: str) -> property:
    return property(operator.attrgetter(new), lambda self, value: setattr(self, new, value))


def _methods(cls: Any, **old_to_new: str) -> None:
    """A subclass that overrides the old name is called under the new one."""
    pairs = {old: new for old, new in old_to_new.items() if hasattr(cls, new)}
    _add(cls, **{old: getattr(cls, new) for old, new in pairs.items()})

    def on_subclass(subclass: Any, **options: Any) -> None:
        super(cls, subclass).__init_subclass__(**options)
        for old, new in pairs.items():
            if (old in vars(subclass)) != (new in vars(subclass)):
                written, other = (old, new) if old in vars(subclass) else (new, old)
                setattr(subclass, other, vars(subclass)[written])

    if pairs:
        cls.__init_subclass__ = classmethod(on_subclass)


def _keyword(owner: Any, name: str, old: str, new: str) -> None:
    """Lets a method, or a function among a module's globals, take `new` as `old=` too."""
    is_global = isinstance(owner, dict)
    function: Any = owner.get(name) if is_global else getattr(owner, name, None)
    if (
        not inspect.isfunction(function)
        or old in (signature := inspect.signature(function)).parameters
    ):
        return

    @functools.wraps(function)
    def renaming(*arguments: Any, **options: Any) -> Any:
        if old in options:
            options[new] = options.pop(old)
        return function(*arguments, **options)

    extra = inspect.Parameter(old, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = sorted([*signature.parameters.values(), extra], key=lambda each: each.kind)
    vars(renaming)["__signature__"] = signature.replace(parameters=parameters)
    (operator.setitem if is_global else setattr)(owner, name, renaming)


# The old names of each module


def _distributed(names: Names) -> None:
    def team(ranks: int) -> Any:
        return names["Mesh"](team=ranks).group("team")

    def on_team_leader(ranks: int, function: Callable[[], Any]) -> Any:
        return names["Mesh"](team=ranks).on_first_rank("team", function)

    names.update(team=team, on_team_leader=on_team_leader)


def _tables(names: Names) -> None:
    row_limit = _module("prompts.formats").MAX_ROW_CHARACTERS
    names.update(MAX_ROW_CHARACTERS=row_limit, MAX_JSON_BYTES=sys.maxsize)


def _loader(names: Names) -> None:
    _add(names["Loader"], underlays=_attribute("base_configs"))
    _keyword(names["Loader"], "__init__", "underlays", "base_configs")
    _keyword(names["Loader"], "compose", "underlays", "base_configs")


def _sharding(names: Names) -> None:
    states = _module("models.optimizer")

    def adam_moments(parameters: Any, optimizer: Any) -> Any:
        # An old caller's weights may be offloaded now, and then a step has nothing to work on.
        storages = {
            names["local"](each).untyped_storage(): names["local"](each).nbytes
            for each in parameters
        }
        away = [storage for storage in storages if storage.nbytes() == 0]
        for storage in away:
            storage.resize_(storages[storage]).fill_(0)
        moments = states.make_blank_state(optimizer)
        for storage in away:
            storage.resize_(0)
        return moments

    names.update(adam_moments=adam_moments, training_state=states.training_state)


def _attention(names: Names) -> None:
    _alias(names, Rule="AttentionOptions")
    _add(names["PackedLayout"], rules_seen=_attribute("options_seen"))
    for function in ("scale_and_cap", "attend", "has_varlen_kernel"):
        _keyword(names, function, "rule", "options")
    for cls in ("Layout", "PackedLayout"):
        _keyword(names[cls], "attend", "rule", "options")


def _sequence_parallel(names: Names) -> None:
    _alias(names, SharedRow="UlyssesAttention")
    _keyword(names["UlyssesAttention"], "attend", "rule", "options")


def _cpu(names: Names) -> None:
    import platform

    names.update(
        IS_GLIBC=platform.libc_ver()[0] == "glibc",
        keep_freed_memory=_module("distributed").keep_freed_memory,
    )


def _decoding(names: Names) -> None:
    decoder = names["SharedPromptDecoder"]
    _add(decoder, seats=_attribute("slots"), seat_of_row=_attribute("slot_of_row"))
    _keyword(decoder, "attend", "rule", "options")


def _interaction(names: Names) -> None:
    _alias(names, Counterpart="Interaction")
    names["ENVIRONMENT_INPUTS"] = _module("multi_turn.environments").INPUTS


def _rewards(names: Names) -> None:
    names.setdefault("Parts", _module("scoring.results").Parts)


def _tools(names: Names) -> None:
    hermes = names["SYNTAXES"]["hermes"]
    names.update(CALL_FORM=hermes.form, TEMPLATE_PRELUDE=names["prelude"](hermes))
    read = _module("multi_turn.syntaxes").calls_in
    _add(
        names["Tools"],
        calls_in=lambda self, message, most: self.bound(read(message, self.syntax), most),
    )


def _pool(names: Names) -> None:
    timed_out = names["TIMED_OUT"] = object()

    def results(self: Any, arguments: Any, timeout: float) -> list[Any]:
        found = [timed_out] * len(arguments)
        for index, outcome in self.outcomes(arguments, timeout):
            if not outcome.timed_out:
                if outcome.error:
                    raise outcome.error
                found[index] = outcome.value
        return found

    _add(names["Pool"], map=results)


def _config(names: Names) -> None:
    def fsdp_sections(self: Any) -> dict[str, Any]:
        keys = _module("settings.unused").FSDP_SECTIONS
        return {key: operator.attrgetter(key)(self) for key in keys}

    _add(names.get("Config"), fsdp_sections=fsdp_sections)
    for name in ("launch_problems", "model_problems"):
        names.setdefault(name, getattr(_module("settings.fit"), name))


def _workers(names: Names) -> None:
    def backward_whole_batch(self: Any, mini: Any, names: Any, objective: Any) -> Any:
        return self.backward(mini, names, objective, mini.mask.new_zeros(len(mini)))

    def set_optimizer(self: Any, optimizer: Any) -> None:
        """The way to change it was to assign another, after `Learner.__init__`."""
        vars(self)["optimizer"] = optimizer
        if state := getattr(self, "optimizer_state", None):
            with self.offload.on_device():
                self.optimizer_state = type(state)(optimizer, state.is_offloaded)

    def set_optimizer_state(self: Any, _offload: Any) -> None:
        """`set_optimizer` has seen to that."""

    names.setdefault("ABOUT_THE_TOP", _module("forward.micro_batches").ABOUT_THE_TOP)
    _keyword(names.get("Worker"), "__init__", "team_size", "sp_size")
    _add(names.get("Worker"), team_size=property(lambda self: self.mesh.size("sp")))
    _add(
        names.get("Learner"),
        backward_whole_batch=backward_whole_batch,
        adam_offload=property(lambda self: self.optimizer_state, set_optimizer_state),
        optimizer=property(lambda self: vars(self)["optimizer"], set_optimizer),
    )
    _methods(names.get("Teachers"), grade="with_log_probs")


def _rollout(names: Names) -> None:
    _methods(names.get("Conversation"), say="add_response", hear="add_observation")
    _add(
        names.get("Engine"),
        counterpart=_attribute("interaction"),
        skeleton=_attribute("meta_model"),
    )
    for cls in ("Engine", "VllmEngine", "BuiltinEngine"):
        _keyword(names.get(cls), "__init__", "counterpart", "interaction")
    _add(names.get("VllmEngine"), skips_head=property(lambda self: self.model.skips_head(self.llm)))
    _keyword(names, "make_engine", "counterpart", "interaction")


def _train_ppo(names: Names) -> None:
    _add(names.get("Setup"), counterpart=_attribute("interaction"))
    _keyword(names.get("Setup"), "__init__", "counterpart", "interaction")


_ADDERS: dict[str, Callable[[Names], Any]] = {
    "distributed": _distributed,
    "settings.loader": _loader,
    "prompts.tables": _tables,
    "models.source": lambda names: _methods(names["ModelSource"], skeleton="meta_model"),
    "models.sharding": _sharding,
    "forward.attention": _attention,
    "forward.head": lambda names: _alias(names, Wanted="HeadOutputs"),
    "forward.sequence_parallel": _sequence_parallel,
    "forward.cpu": _cpu,
    "engines.decoding": _decoding,
    "multi_turn.interaction": _interaction,
    "multi_turn.tools": _tools,
    "subprocesses.pool": _pool,
    "metrics.perf": lambda names: names.update(FlopCounter=_module("forward.flops").FlopCounter),
    "algos": lambda names: _alias(
        names, mean="masked_mean", whiten="masked_whiten", engine_gap="mismatch_metrics"
    ),
    "config": _config,
    "workers": _workers,
    "rollout": _rollout,
    "rewards": _rewards,
    "train_ppo": _train_ppo,
}
