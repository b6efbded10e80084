"""Print docs/settings.md from the dataclasses in config.py. Run it through `make docs`."""

import itertools
import json

from config import CONFIG_DIR, WIRED, Config
from picoverl.compose import compose
from picoverl.compose.values import dotted, leaves
from picoverl.settings import schema

HEADER = """# Settings

Generated from `config.py` by `make docs`. [Configuration](configuration.md) says how to set them.
A default in `${...}` follows another setting.
"""


def row(setting: schema.Setting, default: object) -> str:
    assert default != WIRED, f"configs/wiring.yaml lacks {setting.key}"
    if not isinstance(default, str):
        default = json.dumps(default)
    kind = schema.describe(setting.kind).replace("|", "\\|")
    meaning = setting.help.replace("|", "\\|")
    return f"| `{setting.key}` | `{kind}` | `{default}` | {meaning} |"


def render() -> str:
    wired = {dotted(keys): value for keys, value in leaves(compose(CONFIG_DIR, "wiring"))}
    settings = schema.settings(Config)
    lines = [HEADER]
    for section, keys in itertools.groupby(settings, lambda key: key.partition(".")[0]):
        lines += [f"## {section}\n", "| setting | type | default | meaning |", "|---|---|---|---|"]
        for key in keys:
            default = wired.get(key, schema.to_tree(settings[key].default))
            lines.append(row(settings[key], default))
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    print(render(), end="")
