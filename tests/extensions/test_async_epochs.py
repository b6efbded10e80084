"""An asynchronous epoch trains on each prompt once, whatever a resume changes."""

import collections
import shutil

import harness
import pytest
import tiny
from async_runs import COLOCATED, SEPARATE, V1, resumed_from

from picoverl import redaction

ONE_EPOCH = "trainer.total_training_steps=null trainer.total_epochs=1"
ROWS = 18  # so that the last batch is short


def rows_by_step(run, steps=None):
    """Return the row, from 1, of each group of each step."""
    steps = steps or sorted(int(path.stem) for path in run.folder.glob("rollouts/*.jsonl"))
    found = []
    for step in steps:
        origins = {sample["group"]: sample["origin"] for sample in run.rollouts(step)}
        found.append([int(origin.split()[-1]) for origin in origins.values()])
    return found


def rows_of(run, steps=None):
    return sorted(row for rows in rows_by_step(run, steps) for row in rows)


def one_epoch(toy, mode):
    data = tiny.write_rows(toy.root / "epoch.jsonl", tiny.prompts(ROWS))
    return f"{mode} {ONE_EPOCH} data.train_files={data} rollout.n=2 trainer.save_freq=2"


LONG_GAME = """
class Environment:
    def __init__(self, ground_truth):
        self.is_short = ground_truth != "long"

    def step(self, message):
        return "", 0.0, self.is_short
"""


def with_long_responses(toy, folder, long_rows, count=64):
    """Return overrides for one epoch, in which the prompts at `long_rows` take many steps."""
    (folder / "long_game.py").write_text(LONG_GAME)
    rows = [tiny.row(f"{i}+", "long" if i in long_rows else "short") for i in range(count)]
    return f"""{ONE_EPOCH} data.train_files={tiny.write_rows(folder / "rows.jsonl", rows)}
        data.shuffle=false rollout.n=2 rollout.stop=[] data.max_response_length=79
        rollout.multi_turn.enable=true rollout.multi_turn.environment.path={folder}/long_game.py
        rollout.multi_turn.max_turn_length=4"""


@pytest.mark.parametrize("name", harness.cases(["first", "last"], quick=["first"]))
def test_prompts_with_long_responses_are_trained_on(toy, tmp_path, name):
    changes = with_long_responses(toy, tmp_path, range(4) if name == "first" else range(60, 64))
    run = toy.train(COLOCATED, changes, f"{V1}.colocate_async.num_warmup_batches=2")
    assert rows_of(run) == list(range(1, 65))


@pytest.mark.slow
def test_on_separate_ranks_they_are_too_unless_they_are_dropped(toy, tmp_path):
    changes = f"{SEPARATE} {with_long_responses(toy, tmp_path, [0, 1, 62, 63])}"
    drop = f"{changes} {V1}.sampler.max_off_policy_strategy=drop"
    runs = toy.launch(2, {"default": changes, "drop": drop})
    assert rows_of(runs["default"]) == list(range(1, 65))
    assert sum(runs["drop"].series("training/off_policy/evicted_samples")) > 0


@pytest.mark.parametrize("name", harness.cases(["0", "0.5", "3"], quick=["3"]))
def test_no_prompt_overtakes_an_earlier_epoch(toy, tmp_path, name):
    changes = with_long_responses(toy, tmp_path, [6], count=7)  # its batch spans two epochs
    ahead = f"{V1}.colocate_async.num_warmup_batches={name}"
    run = toy.train(COLOCATED, changes, ahead, "trainer.total_epochs=3")
    in_order = [row for rows in rows_by_step(run) for row in rows]
    assert len(in_order) == 21
    assert all(sorted(in_order[start : start + 7]) == list(range(1, 8)) for start in (0, 7, 14))


# Each makes the samples in flight unfit.
CHANGES = {
    "n": "rollout.n=4",
    "length": "data.max_response_length=5",
    "temperature": "rollout.temperature=0.4",
    "stop": "rollout.stop=[b]",
    "system prompt": "data.system_prompt=hi",
    "batch size": "data.train_batch_size=6 actor.ppo_mini_batch_size=3",
    "sync": f"{V1}.trainer_mode=sync",
}


def assert_drawn_again(first, resumed):
    assert sorted(rows_of(first, [1, 2]) + rows_of(resumed)) == list(range(1, ROWS + 1))
    settings = resumed.config
    for path in resumed.folder.glob("rollouts/*.jsonl"):
        samples = harness.read_jsonl(path)
        sizes = collections.Counter(sample["group"] for sample in samples)
        assert set(sizes.values()) == {settings["rollout"]["n"]}
        for sample in samples:
            assert sample["policy_versions"][0] >= 2
            assert len(sample["response_ids"]) <= settings["data"]["max_response_length"]
            assert ("hi" in sample["input"]) == bool(settings["data"]["system_prompt"])


def assert_is_of_other_rows(resumed):
    samples = resumed.rollouts(3) + resumed.rollouts(4)
    assert all("-z" in sample["input"] and "other" in sample["origin"] for sample in samples)
    assert rows_of(resumed) == list(range(1, 9))


def other_rows(toy):
    rows = [tiny.row(f"{number}-z") for number in range(8)]
    return f"data.train_files={tiny.write_rows(toy.root / 'other.jsonl', rows)}"


@pytest.fixture(scope="module")
def first(toy):
    return toy.train(one_epoch(toy, COLOCATED))


@pytest.mark.parametrize("name", harness.cases(CHANGES, quick=["n"]))
def test_samples_in_flight_are_drawn_again_under_other_limits(toy, first, name):
    resumed = toy.train(one_epoch(toy, COLOCATED), resumed_from(first, 2), CHANGES[name])
    assert_drawn_again(first, resumed)


@pytest.mark.slow
def test_with_another_file_all_samples_are_of_that_file(toy, first):
    resumed = toy.train(one_epoch(toy, COLOCATED), resumed_from(first, 2), other_rows(toy))
    assert_is_of_other_rows(resumed)


@pytest.mark.slow
def test_a_moved_file_changes_nothing(toy, first, tmp_path):
    changes = one_epoch(toy, COLOCATED)
    moved = shutil.copy(toy.root / "epoch.jsonl", tmp_path / "moved.jsonl")
    resumed = toy.train(changes, resumed_from(first, 2), f"data.train_files={moved}")
    harness.assert_same_tensors(resumed.state(), first.state())
    assert all(str(moved) in sample["origin"] for sample in resumed.rollouts(3))


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4, 5])
@pytest.mark.parametrize("change", ["", "data.seed=4", "rollout.n=3", CHANGES["batch size"]])
def test_a_run_that_gets_a_second_epoch_takes_each_prompt_twice(toy, first, step, change):
    more = f"trainer.total_epochs=2 {change}"
    resumed = toy.train(one_epoch(toy, COLOCATED), resumed_from(first, step), more)
    rows = rows_of(first, range(1, step + 1)) + rows_of(resumed)
    assert collections.Counter(rows) == dict.fromkeys(range(1, ROWS + 1), 2)


@pytest.mark.slow
def test_conversations_in_flight_start_again_if_the_environment_is_edited(toy, tmp_path, capsys):
    file = tmp_path / "edited_game.py"
    shutil.copy(harness.ROOT / "tests/environments.py", file)
    changes = f"{one_epoch(toy, COLOCATED)} {toy.game} rollout.multi_turn.environment.path={file}"
    run = toy.train(changes)
    file.write_text(file.read_text().replace('"o" *', '"pq" *'))
    assert_drawn_again(run, toy.train(changes, resumed_from(run, 2)))
    assert "Changed: rollout.multi_turn.environment.path." in capsys.readouterr().err


@pytest.mark.slow
def test_the_same_holds_on_separate_ranks(toy):
    changes = one_epoch(toy, SEPARATE)
    changed = {name: CHANGES[name] for name in ("n", "length", "batch size")}
    changed |= {"rows": other_rows(toy), "nothing": ""}
    first = harness.Run(toy.folder())
    resumed = {name: harness.Run(toy.folder()) for name in changed}
    jobs = [toy.arguments(changes, folder=first.folder)]
    for name, run in resumed.items():
        jobs.append(
            toy.arguments(changes, resumed_from(first, 2), changed[name], folder=run.folder)
        )
    harness.launch(2, jobs, toy.root)

    assert rows_of(first) == list(range(1, ROWS + 1))
    harness.assert_same_tensors(resumed.pop("nothing").state(), first.state())
    assert_is_of_other_rows(resumed.pop("rows"))
    for run in resumed.values():
        assert_drawn_again(first, run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["in flight", "dump"])
def test_saved_samples_hold_no_value_from_the_environment(toy, tmp_path, monkeypatch, name):
    monkeypatch.setattr(redaction, "_stand_ins", {})
    hidden = tmp_path / "hidden-4f7a9c"
    monkeypatch.setenv("MODEL", str(tiny.save(hidden / "model")))
    monkeypatch.setenv("ROWS", shutil.copy(str(toy.data), hidden))
    changes = f"""{toy.game} model.path=${{oc.env:MODEL}} data.train_files=${{oc.env:ROWS}}
        model.lora_rank=2 trainer.save_freq=1"""
    folder = tmp_path / "run"
    dumping = f"skip.rollout.enable=true skip.rollout.steps=[1] skip.rollout.dump_dir={folder}/dump"
    toy.train(changes, dumping if name == "dump" else COLOCATED, folder=folder)
    saved = [*folder.rglob("stateful.json"), *folder.glob("**/model/**/*.*")]
    saved += folder.glob("hf/**/*.*")
    assert [path for path in saved if b"hidden-4f7a9c" in path.read_bytes()] == []
