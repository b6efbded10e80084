"""The report labels each run with what trained it, and compares only like with like."""

import html
import re
import shutil

import harness
import pytest
import tiny

from picoverl.cli import report
from picoverl.errors import ConfigError

MEAN = "val-core/toy/reward/mean@1"
LEFT_OUT = "Left out of the means over seeds"
# An untrained model's validation scores 0, and a later one 2. It fails after $LAST_CALL calls.
SCORER = """
import os

calls = 0

def compute_score(solution_str, ground_truth, **_):
    global calls
    calls += 1
    if calls > int(os.environ.get("LAST_CALL", 1000)):
        raise KeyError("the scorer's own mistake")
    return 0 if calls <= 2 else 2
"""


@pytest.fixture
def small(toy, tmp_path):
    """Return the settings of a short run with two validation rows."""
    data = tiny.write_rows(tmp_path / "val.jsonl", tiny.prompts()[:2])
    return f"""data.val_files={data} trainer.total_training_steps=1 data.max_response_length=4
        trainer.test_freq=1 reward.max_retries=0"""


@pytest.fixture
def page(tmp_path, monkeypatch):
    """Return a function that reports on runs. It draws no charts, which take long."""
    monkeypatch.setattr(report, "_charts", lambda runs: "")

    def write(*folders):
        report.report(list(folders), tmp_path / "page.html")
        return (tmp_path / "page.html").read_text()

    return write


def table(page, title):
    """Return a table's rows, without its headings."""
    text = page.partition(f"<h2>{title}")[2].partition("</table>")[0]
    rows = [re.findall(r"<td><div>(.*?)</div>", row, re.DOTALL) for row in text.split("<tr>")]
    return [list(map(html.unescape, row)) for row in rows if row]


def test_a_failed_seed_is_left_out_of_the_mean(toy, small, page, tmp_path, monkeypatch):
    (tmp_path / "scorer.py").write_text(SCORER)
    changes = f"{small} reward.custom_reward_function.path={tmp_path}/scorer.py"
    for seed in (0, 1):
        toy.train(changes, f"trainer.seed={seed}", folder=tmp_path / f"seed{seed}")
    monkeypatch.setenv("LAST_CALL", "2")
    with pytest.raises(Exception, match="own mistake"):
        toy.train(changes, "trainer.seed=2", folder=tmp_path / "seed2")
    assert harness.Run(tmp_path / "seed2").series(MEAN) == [0]

    text = page(*sorted(tmp_path.glob("seed*")))
    ((names, _, _, step, seeds, mean, _),) = table(text, "Across seeds")
    assert (names, step, seeds, mean) == ("seed0, seed1", "1", "2", "2.000")
    assert table(text, LEFT_OUT) == [["seed2", "It has failed or is unfinished, at step 0."]]


def test_a_branch_is_labelled_as_one(toy, small, page):
    parent = toy.train(small, "trainer.save_freq=1")
    named = f"trainer.resume_mode=resume_path trainer.resume_from_path={parent.folder}"
    branch = toy.train(small, named, "trainer.total_training_steps=2")
    assert "branched from" in page(parent.folder, branch.folder)


@pytest.mark.slow
@pytest.mark.parametrize("difference", ["resume", "rows", "scorer", "variable", "none"])
def test_runs_with_equal_settings_can_differ_in_more_than_the_seed(
    toy, small, page, tmp_path, monkeypatch, difference
):
    data, scorer = tmp_path / "train.jsonl", shutil.copy(harness.SCORERS, tmp_path)
    changes = f"""{small} data.train_files={data} reward.custom_reward_function.path={scorer}
        trainer.seed=${{oc.env:SEED}} actor.clip_ratio=${{oc.env:CLIP}} trainer.save_freq=1"""
    tiny.write_rows(data, tiny.prompts())
    monkeypatch.setenv("CLIP", "0.2")
    monkeypatch.setenv("SEED", "0")
    first = toy.train(changes, "trainer.total_training_steps=2")

    monkeypatch.setenv("SEED", "1")
    if difference == "rows":
        tiny.write_rows(data, tiny.prompts()[::-1])
    if difference == "scorer":
        (tmp_path / "scorers.py").write_text(harness.SCORERS.read_text().replace("/ 50", "/ 25"))
    if difference == "variable":
        monkeypatch.setenv("CLIP", "0.3")
    second = toy.train(changes, "actor.optim.lr=0.5" if difference == "resume" else "")
    toy.train(changes, "trainer.total_training_steps=2", folder=second.folder)

    text = page(first.folder, second.folder)
    assert len(table(text, "Across seeds")) == (difference == "none")
    assert len(table(text, LEFT_OUT)) == (0 if difference == "none" else 2)
    if difference == "resume":
        row = ["actor.optim.lr", "0.001", "0.5 until step 1, then 0.001"]
        assert row in table(text, "Settings that differ")


def test_before_and_after_are_of_the_same_validation(toy, small, page, tmp_path, capfd):
    run = toy.train(small, "trainer.save_freq=1")
    tiny.write_rows(tmp_path / "val.jsonl", tiny.prompts()[2:4])
    capfd.readouterr()
    toy.train(small, "trainer.save_freq=1 trainer.total_training_steps=3", folder=run.folder)
    assert re.search(r"toy: .* at step 2 -> .* at step 3", capfd.readouterr().out)

    text = page(run.folder)
    assert [row[2] for row in table(text, "Validation, first and last")] == ["2", "3"]
    assert "in another way before step 2" in text and "<div>step 2</div>" in text
    (run.folder / "history.json").unlink()  # version 0.1.0 wrote none
    assert [row[2] for row in table(page(run.folder), "Validation, first")] == ["2", "3"]


def test_weights_stand_for_their_run_and_secrets_stay_out(toy, small, page, tmp_path):
    changes = f"{small} trainer.save_freq=1 trainer.metric_for_best_model={MEAN}"
    folder = toy.train(changes).folder
    for name in ("global_step_1", "hf", "best"):
        assert page(folder / name) == page(folder)
    for model in (toy.model, shutil.copytree(folder / "global_step_1", tmp_path / "copy")):
        with pytest.raises(ConfigError, match="picoverl eval"):
            page(model)

    old = shutil.copytree(folder, tmp_path / "old")  # version 0.1.0 wrote keys into config.yaml
    settings = (old / "config.yaml").read_text()
    with_key = settings.replace("reward_kwargs: {}", "reward_kwargs: {api_key: sk-0123456789}")
    (old / "config.yaml").write_text(with_key)
    text = page(folder, old)
    assert "api_key" in text and "0123456789" not in text


@pytest.mark.slow
def test_a_validation_in_which_nothing_was_scored(toy, small, tmp_path, monkeypatch):
    (tmp_path / "scorer.py").write_text(SCORER)
    monkeypatch.setenv("LAST_CALL", "14")  # the first validation, and one step
    changes = f"""{small} reward.custom_reward_function.path={tmp_path}/scorer.py
        reward.reward_manager.name=rate_limited trainer.metric_for_best_model={MEAN}"""
    runs = [toy.train(changes, f"trainer.seed={seed}") for seed in (0, 1)]
    assert runs[0].series(MEAN) == [0, None]
    report.report([run.folder for run in runs], tmp_path / "page.html")
    text = (tmp_path / "page.html").read_text()
    assert not table(text, "Across seeds") and "[failed]" in text
