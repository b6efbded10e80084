"""The manual's commands run, on the tiny model, and what it names exists."""

import operator
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import harness
import pytest
import tiny
from harness import ROOT

import config
import picoverl
import train_ppo
from benchmarks import estimates, reading
from picoverl.cli import commands as cli
from picoverl.settings import schema

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def commands(page):
    blocks = re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL)
    return [shlex.split(line, comments=True) for block in blocks for line in block.splitlines()]


@pytest.fixture(scope="module")
def small(toy):
    """Gives the overrides that shrink a command."""
    model = tiny.save(toy.root / "long-context", tiny.model(max_position_embeddings=4096))
    rows = [tiny.row(f"{i}+1", str(i + 1), "gsm8k") for i in range(4)]
    data = tiny.write_rows(toy.root / "manual.jsonl", rows)

    def overrides(words):
        cfg = config.from_command_line(words).config
        changes = f"""model.path={model} rollout.name=hf reward.num_workers=0
            data.train_batch_size=2 actor.ppo_mini_batch_size=2
            data.max_response_length=40 data.max_prompt_length=999
            data.val_max_samples=2 data.train_max_samples=4"""
        if not cfg.trainer.val_only and cfg.trainer.total_training_steps != 4:
            changes += " trainer.total_training_steps=1"
        if "openai/gsm8k" in cfg.data.train_files:
            changes += f" data.train_files={data} data.val_files={data}"
        if cfg.distillation.enabled:
            changes += f" distillation.teacher_models.teacher_model.model_path={model}"
        return changes.split()

    return overrides


def assert_had_an_effect(command, folder, output):
    if command.check_only:
        assert folder is None and command.config.model.path in output
    elif command.sweep:
        assert len(list(Path().rglob("metrics.jsonl"))) > 1
    elif command.config.trainer.val_only:
        assert any(key.startswith("val-core/") for key in harness.Run(folder).metrics[-1])
    else:
        assert harness.Run(folder).series("timing_s/step")
        assert list(folder.glob("hf/*.safetensors"))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda p: p.name)
def test_the_commands_run(page, small, tmp_path, monkeypatch, capsys):
    """Launchers, make, pip and the algorithm example have tests of their own."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / "experiments").mkdir()
    (tmp_path / "experiments/mine.yaml").write_text(
        harness.code_in("configuration.md", "mine.yaml")
    )
    for words in commands(page):
        if words[:2] == ["picoverl", "train"]:
            words = ["train_ppo.py", *words[2:]]
        if {"--help", "doctor"} & {*words} or "actor.policy_loss.loss_mode=capped" in words:
            continue
        if "train_ppo.py" in words:
            arguments = words[words.index("train_ppo.py") + 1 :]
            command = config.from_command_line([*arguments, *small(arguments)])
            folder = train_ppo.main(command)
            assert_had_an_effect(command, folder, capsys.readouterr().out)
        elif words[0] == "picoverl":
            monkeypatch.setattr(sys, "argv", words)
            files_before = set(tmp_path.rglob("*"))
            cli.main()
            assert capsys.readouterr().out or set(tmp_path.rglob("*")) > files_before, words
        elif words[0] == "make":
            subprocess.run(["make", "-n", words[1]], cwd=ROOT, check=True, capture_output=True)
        elif words[:2] == ["python", "-m"]:
            assert (ROOT / f"{words[2].replace('.', '/')}.py").is_file()
        else:
            assert words[0] in ("source", "pip") or words == ["python", "algos.py"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [re.sub(r"[^\w -]", "", x).lower() for x in re.findall("^#+ (.*)", text, re.M)]
        assert not anchor or anchor in [each.replace(" ", "-") for each in headings], anchor


def test_the_functions_and_settings_that_it_names_exist():
    step = (ROOT / "docs/design.md").read_text().partition("\n## ")[0]
    names = re.findall(r"`(data|rollout|rewards|algos|workers)\.((?!py)[\w.]+)`", step)
    assert len(names) > 10 and all(operator.attrgetter(y)(sys.modules[x]) for x, y in names)
    known = [
        *schema.settings(config.Config()),
        "rollout.seed",
        "trainer.device",
        "actor.grad_clip",
    ]
    sections = "model|actor|ref|rollout|critic|reward|algorithm|trainer|distillation"
    for page in PAGES:
        for key in re.findall(rf"`((?:{sections})\.(?!py)[a-z_.]*[a-z])[`=]", page.read_text()):
            is_open = key.startswith("rollout.engine_kwargs.vllm.")
            assert is_open or any(f"{x}.".startswith(f"{key}.") for x in known), (page.name, key)


def test_the_tables_are_current():
    assert estimates.table() in (ROOT / "docs/scaling.md").read_text()
    design = (ROOT / "docs/design.md").read_text()
    for folder, heading in [("picoverl", "The library"), ("picoverl/extensions", "The extensions")]:
        section = design.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        first_cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.M))
        present = {path.stem for path in (ROOT / folder).glob("[a-z]*")} - {"extensions", "cli"}
        assert set(re.findall(r"`(\w+)", first_cells)) == present
    for layer, size in reading.layer_sizes().items():
        for text in (design, (ROOT / "README.md").read_text()):
            (stated,) = re.findall(rf"\| the {layer}\b[^|]*\| ([\d,]+) \|", text)
            assert int(stated.replace(",", "")) == pytest.approx(size, rel=0.1), layer
    lengths = re.findall(r"\| `(\w+\.py)` \| ([\d,]+) \|", (ROOT / "README.md").read_text())
    assert {name for name, _ in lengths} == {path.name for path in ROOT.glob("*.py")}
    for name, stated in lengths:
        actual = len((ROOT / name).read_text().splitlines())
        assert int(stated.replace(",", "")) == pytest.approx(actual, rel=0.1), name


@pytest.mark.parametrize("words", ["picoverl.train", "from_tokens"])
def test_the_python_examples_run(toy, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    small = {"model.path": toy.model, "rollout.name": "hf", "data.max_prompt_length": 99}
    monkeypatch.setattr(picoverl, "train", lambda x, own=picoverl.train: own(x | small))
    (tmp_path / "example.py").write_text(harness.code_in("experiments.md", words))
    names = runpy.run_path("example.py")
    assert "batch" in names or (names["folder"] / "hf").is_dir()
