"""Prints docs/settings.md from the dataclasses in config.py. Run it through `make docs`."""

import itertools
import json

from config import CONFIG_DIR, WIRED, Config
from picoverl.compose import compose
from picoverl.settings import schema

HEADER = """# Settings

Generated from `config.py` by `make docs`. [Configuration](configuration.md) says how to set them.
A default in `${...}` follows another setting.
"""


def cell(text: str) -> str:
    return text.replace("|", "\\|")


def default_of(setting: schema.Setting) -> str:
    value = schema.to_tree(setting.default)
    wired = compose(CONFIG_DIR, "wiring")
    for name in setting.key.split("."):
        wired = wired.get(name, {})
    value = wired or value
    assert value != WIRED, f"configs/wiring.yaml lacks {setting.key}"
    return value if isinstance(value, str) else json.dumps(value)


def render() -> str:
    lines = [HEADER]
    settings = schema.settings(Config).values()
    for section, members in itertools.groupby(settings, lambda each: each.key.partition(".")[0]):
        lines += [f"## {section}\n", "| setting | type | default | meaning |", "|---|---|---|---|"]
        for setting in members:
            kind, default = cell(schema.describe(setting.kind)), default_of(setting)
            lines.append(f"| `{setting.key}` | `{kind}` | `{default}` | {cell(setting.help)} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render(), end="")
