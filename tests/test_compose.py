"""The composer against Hydra: recorded cases, and Hydra itself on generated ones."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from picoverl.compose import ConfigError, compose, resolve, yaml_files
from picoverl.compose.interpolate import escape
from picoverl.compose.values import parse_value, plain

CASES = json.loads((Path(__file__).parent / "reference" / "compose.json").read_text())["cases"]
TAKEN_AS_TEXT = ("override_syntax", "ambiguous_sweep")


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def typed(tree):
    """Return the tree as JSON, in which 1, 1.0 and true all differ."""
    return json.dumps(tree, sort_keys=True)


@pytest.mark.parametrize("case", CASES, ids=[case["name"] for case in CASES])
def test_recorded_case(case, tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CASE_")]:
        monkeypatch.delenv(name)
    for name, value in case["env"].items():
        monkeypatch.setenv(name, value)
    arguments = write(tmp_path, case["files"]), case["config_name"], case["overrides"]
    if "result" in case:
        assert typed(resolve(compose(*arguments))) == typed(case["result"])
    elif case["error"]["kind"] in TAKEN_AS_TEXT:
        assert compose(*arguments)["data"]["path"] == case["overrides"][0].partition("=")[2]
    elif case["error"]["stage"] == "compose":
        with pytest.raises(ConfigError):
            compose(*arguments)
    else:
        tree = compose(*arguments)
        with pytest.raises(ConfigError):
            resolve(tree)


_PIECES = [*"ab01_.e+-,:[]{}'\" /\\", "null", "True", "1e-3", "${a}", "${b:c,d}", "inf"]


@given(
    st.lists(st.lists(st.sampled_from(_PIECES), max_size=6).map("".join), min_size=25, max_size=25)
)
def test_values_that_hydra_accepts_mean_the_same(texts):
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    for text in texts:
        ours = plain(parse_value(text))  # whatever the text, this must not raise
        try:
            override = OverridesParser.create().parse_override(f"key={text}")
        except HydraException:
            continue
        if not override.is_sweep_override() and text.strip():
            assert repr(ours) == repr(override.value()), text


_GROUPS = {
    "a/x.yaml": "v: ax\nn: {p: 1}\n",
    "a/y.yaml": "# @package _global_\nv: ay\ndefaults:\n  - /b@inner: x\n",
    "b/x.yaml": "defaults:\n  - _self_\n  - base\nv: bx\n",
    "b/y.yaml": "# @package a.n\ndefaults:\n  - c: x\nq: [1, 2]\n",
    "b/base.yaml": "v: base\nw: ???\n",
    "b/c/x.yaml": "v: cx\n",
    "b/c/y.yaml": "v: cy\n",
    "plain.yaml": "a: {v: plain, n: {p: 2}}\n",
}
_ENTRIES = [
    "a: x",
    "a: y",
    "b: x",
    "b: y",
    "b: null",
    "b@a: x",
    "optional a@o: z",
    "plain",
    "_self_",
]
_ENTRIES += ["b@t: ${a}", "b/base@s", "b/c: [x, y]"]
_OVERRIDES = [
    "a=y",
    "b=x",
    "b=y",
    "~b",
    "b@a=y",
    "+b@new=y",
    "v=1",
    "++a.n.p=5",
    "+k.l=[1]",
    "~a.v",
]


@given(
    st.lists(st.sampled_from(_ENTRIES), unique_by=lambda entry: entry.split(":")[0], max_size=4),
    st.lists(
        st.sampled_from(_OVERRIDES), unique_by=lambda o: o.strip("+~").split("=")[0], max_size=2
    ),
)
@pytest.mark.filterwarnings("ignore")
def test_trees_that_hydra_composes_are_the_same(tmp_path_factory, entries, overrides):
    import hydra
    from omegaconf import OmegaConf

    root = yaml.safe_dump({"defaults": list(map(yaml.safe_load, entries))})
    folder = write(tmp_path_factory.mktemp("tree"), _GROUPS | {"root.yaml": root + "v: root\n"})
    try:
        with hydra.initialize_config_dir(str(folder), version_base=None):
            expected = OmegaConf.to_container(hydra.compose("root", overrides))
    except hydra.errors.HydraException:
        with pytest.raises(ConfigError):
            compose(folder, "root", overrides)
    else:
        assert typed(compose(folder, "root", overrides)) == typed(expected)


@given(
    st.lists(st.sampled_from(["\\", "${", "}", "a", "$", "no", "1e3", "\n", "'", "\x85", " "])).map(
        "".join
    )
)
def test_any_text_survives_saving(tmp_path_factory, text):
    folder = write(
        tmp_path_factory.mktemp("text"), {"c.yaml": yaml_files.dump(escape({"k": text}))}
    )
    assert resolve(compose(folder, "c", [])) == {"k": text}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding):
    group = "# @package _global_\r\ntext: |\r\n  é\r\n  b\r\n".encode(encoding)
    write(tmp_path, {"c.yaml": "defaults:\r\n  - g: x\r\n".encode(encoding), "g/x.yaml": group})
    assert compose(tmp_path, "c", []) == {"text": "é\nb\n"}


def doubling(template):
    return "k0: [x]\n" + "".join(template.format(new=i + 1, old=i) for i in range(28))


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (
            {"c.yaml": doubling("k{new}: &k{new} [*k{old}, *k{old}]\n").replace("[x]", "&k0 [x]")},
            "expands",
        ),
        ({"c.yaml": doubling("k{new}: ['${{k{old}}}', '${{k{old}}}']\n")}, "expands"),
        ({"c.yaml": doubling("k{new}: ${{k{old}}}${{k{old}}}\n")}, "expands"),
        ({"c.yaml": "a: " + "[" * 100_000}, "nested"),
        ({"c.yaml": "a: &a [*a]"}, "nested"),
        ({"c.yaml": "a: " + "${" * 2000 + "}" * 2000}, "levels"),
        ({"c.yaml": "#" * 300_000}, "KiB"),
        ({"c.yaml": "defaults: [d]", "d.yaml": "defaults: [c]"}, "includes itself"),
        ({"c.yaml": "a: !!python/object/apply:os.getcwd []"}, "not allowed"),
        ({"c.yaml": "a:\n  b: 1\n  b: 2"}, r"c.yaml:3: duplicate key a.b"),
        ({"c.yaml": "a: 1\n\tb: 2"}, "c.yaml:2"),
        ({"c.yaml": "- a"}, "key: value"),
        ({"c.yaml": "a: ${b}\nb: ${a}"}, "a -> b -> a"),
        ({"c.yaml": b"a: \xe9"}, "UTF-8"),
    ],
)
def test_refusals(tmp_path, files, words):
    with pytest.raises(ConfigError, match=words):
        resolve(compose(write(tmp_path, files), "c", []))


def test_dumped_yaml_means_the_same_to_pyyaml():
    tree = {"lr": 1e-6, "name": "no", "none": "None"}
    assert yaml.safe_load(yaml_files.dump(tree)) == tree


def test_it_imports_no_torch():
    code = "import sys, picoverl.compose; sys.exit('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent.parent).returncode
        == 0
    )
