"""Users' code imports its own project and verl's scorers, and verl's data sources are scored."""

import builtins
import importlib.util
import sys

import pytest
import tiny
from conversations import CHATML, KEY, byte_tokenizer, call, heard
from scoring_helpers import FUNCTION, NO_FUNCTION, score

import config
import data
from picoverl import user_code
from picoverl.errors import ConfigError
from picoverl.runner import user_imports


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Return a function that writes files to a new working directory. It is forgotten after."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr(builtins, "__import__", builtins.__import__)
    monkeypatch.setattr(user_imports, "_folders", [])

    def write(files):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)

    yield write
    for name in list(sys.modules):
        if name.partition(".")[0] in ("mytask", "verl"):
            del sys.modules[name]


def scorer(body):
    return f"def compute_score(solution_str, ground_truth):\n    {body}\n"


CLASHING = {
    "config.py": "A = 1",
    "data/tables.py": "import config\nB = 10 * config.A",
    "rewards/__init__.py": "from .parts import C",
    "rewards/parts.py": "from data import tables\nC = 10 * tables.B",
    "mytask/parts/marks.py": "import data.tables, rewards\nTOTAL = data.tables.B + rewards.C",
}
LAZY = "from mytask.parts import marks; from config import A; return marks.TOTAL + A"


@pytest.mark.parametrize(
    ("file", "workers"),
    [
        ("mytask/reward.py", 1),
        ("mytask/mytask.py", 0),
        pytest.param("mytask/mytask.py", 1, marks=pytest.mark.slow),
        pytest.param("rewards/mine.py", 1, marks=pytest.mark.slow),
    ],
)
def test_a_scorer_imports_its_project_whatever_its_modules_names(toy, project, file, workers):
    project(CLASHING | {file: scorer(LAZY)})
    changes = f"{FUNCTION}.path={file} reward.num_workers={workers}"
    assert score(toy, [("x", "1")], changes).scores == 111
    assert __import__("config", globals()) is config and sys.modules["data"] is data


@pytest.mark.parametrize("path", ["pkg://mytask.reward", "file://mytask/reward.py"])
def test_a_path_may_be_written_as_in_verl(toy, project, path):
    project({"mytask/reward.py": scorer("return 0.25")})
    changes = f"reward.custom_reward_function.path={path} reward.num_workers=1"
    assert score(toy, [("a", "b")], changes).scores.tolist() == [0.25]


def test_a_stage_file_is_imported_if_the_project_has_no_such_module(project):
    project(
        {"data/prepare.py": "", "config.yaml": "", "mine.py": "import config\nfrom data import *"}
    )
    module = user_code.load_module("key", "mine.py")
    assert module.config is config and module.Batch is data.Batch


def test_a_stage_file_is_not_loaded_a_second_time(project, monkeypatch):
    project({"data.py": "from data import Batch", "config.py": "", "mine.py": "import config"})
    assert user_code.load_module("key", "data.py").Batch is data.Batch
    monkeypatch.setattr(config, "__file__", "config.py")  # as if the run used this copy
    assert user_code.load_module("key", "mine.py").config is config


TOOL_CLASS = """
from picoverl.tools import BaseTool, ToolResponse
class Total(BaseTool):
    async def execute(self, instance_id, parameters, **_):
        from mytask.parts import marks
        return ToolResponse(text=str(marks.TOTAL)), 0, {}
"""
TOOL_CONFIG = """
tools:
- class_name: workers.total.Total
  tool_schema: {type: function, function: {name: total}}
"""
GAME = "class Environment:\n  def step(self, message): import config; return '', config.A, True"


@pytest.mark.parametrize("isolation", ["thread", pytest.param("process", marks=pytest.mark.slow)])
def test_tools_and_environments_import_their_project(play, project, isolation):
    project(CLASHING | {"workers/total.py": TOOL_CLASS})
    project({"mytask/tools.yaml": TOOL_CONFIG, "mytask/game.py": GAME})
    changes = f"{NO_FUNCTION} {KEY}.enable=true {KEY}.tool_config_path=mytask/tools.yaml"
    changes += f" {KEY}.environment.path=mytask/game.py {KEY}.isolation={isolation}"
    batch = play([call("total"), "."], changes)
    play.setup.interaction.close()
    assert heard(batch) == ["110"] and batch.scores == 1


# verl's scorers

FROM_VERL = "from verl.utils.reward_score import math_reward"
LIKE_VERL = {  # its packages import what is not installed, as verl's do without their dependencies
    "verl/__init__.py": "import not_installed",
    "verl/utils/__init__.py": "import not_installed",
    "verl/utils/reward_score/__init__.py": "",
    "verl/utils/reward_score/math_reward.py": "def compute_score(a, b): return b in a",
}


@pytest.mark.parametrize(
    "files",
    [
        {"mine.py": f"{FROM_VERL}\n" + scorer("return 1")},
        {"mine.py": scorer(FROM_VERL)},
        {"mine.py": scorer(f"try: {FROM_VERL}\n    except Exception: return 0")},
        {"mine.py": scorer("from mytask import parts"), "mytask/parts.py": FROM_VERL},
    ],
    ids=["at the top", "in a function", "behind except", "in another file"],
)
def test_without_verl_a_file_that_imports_its_scorers_is_refused_at_the_start(project, files):
    if importlib.util.find_spec("verl"):
        pytest.skip("verl is installed")
    project(files)
    with pytest.raises(ConfigError, match="Run `pip install --no-deps verl==0.9.1 "):
        user_code.load_module("key", "mine.py")


def test_a_file_that_can_do_without_verl_is_not_refused(project):
    project({"mine.py": f"try: {FROM_VERL}\nexcept ImportError: math_reward = None"})
    assert hasattr(user_code.load_module("key", "mine.py"), "math_reward")


IN_A_SPAWNED_PROCESS = """
import multiprocessing
from verl.utils.reward_score.math import compute_score as by_former_name
def compute_score(solution_str):
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # as verl's math_verify does
        return pool.apply_async(by_former_name, [solution_str, "2"]).get(20)
"""


def test_verls_scorers_are_imported_without_its_dependencies(toy, project):
    project(LIKE_VERL | {"mine.py": FROM_VERL + IN_A_SPAWNED_PROCESS})
    changes = f"{FUNCTION}.path=mine.py reward.num_workers=1 reward.max_retries=0"
    assert score(toy, [("2", ""), ("3", "")], changes).scores.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("from verl import DataProto", "Remove that import"),
        (scorer("from verl.utils.reward_score import mine"), "cannot import .*reward_score.mine"),
    ],
)
def test_what_verl_cannot_supply_is_refused(project, code, words):
    project(LIKE_VERL | {"mine.py": code})
    with pytest.raises(ConfigError, match=words):
        user_code.load_module("key", "mine.py")


# verl's data sources


def scores(toy, source, samples):
    changes, words = f"{NO_FUNCTION} reward.num_workers=0", byte_tokenizer(CHATML)
    return score(toy, samples, changes, source=source, tokenizer=words).scores.tolist()


def test_geometry3k_pays_for_the_answer_and_for_the_form(toy):
    pytest.importorskip("math_verify")
    in_form = r"<think>Half of 6.</think> \boxed{3}"
    samples = [(in_form, "3"), (in_form, "4"), (r"\boxed{2\sqrt5}", r"2 \sqrt { 5 }")]
    samples += [(r"<think>\boxed{3}</think> 3", "3"), (r"\boxed{4} or \boxed{3}", "3")]
    assert scores(toy, "hiyouga/geometry3k", samples) == pytest.approx([1, 0.1, 0.9, 0, 0.9])


def test_search_r1_matches_the_last_answer_with_any_target(toy):
    right, truth = "<answer> the U.S.A. </answer>", {"target": ["America", "USA"]}
    texts = [f"<answer>Peru</answer>{right}", f"{right}<answer>Peru</answer>", "USA"]
    texts += [f"<think>{right}</think>", right * 11]
    assert scores(toy, "searchR1_nq", [(text, truth) for text in texts]) == [1, 0, 0, 0, 0.25]


def test_the_rows_of_these_sources_are_checked(toy, tmp_path):
    def prepare(truth):
        rows = [tiny.row("a", truth, "searchR1_musique")] * 4
        file = tiny.write_rows(tmp_path / f"{next(iter(truth))}.jsonl", rows)
        toy.prepare(f"{NO_FUNCTION} data.train_files={file}")

    prepare({"target": ["b"]})
    with pytest.raises(ConfigError, match="row 1.*target"):
        prepare({"other": ["b"]})
