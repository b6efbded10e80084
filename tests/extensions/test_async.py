"""Both asynchronous modes record true log-probabilities, equal the plain replay, and resume."""

import collections
import math
import shutil
import sys

import harness
import pytest
import tiny
from async_runs import COLOCATED, LONG, SEPARATE, V1, assert_replays_with_stale_tokens, resumed_from
from conversations import KEY
from engines import VLLM
from hypothesis import given
from hypothesis import strategies as st
from replay import assert_replays

from picoverl.errors import ConfigError
from picoverl.extensions.asynchronous.backlog import Backlog, Group

pytestmark = pytest.mark.device

LIMIT = f"{V1}.sampler.max_off_policy"
OFF_POLICY = "training/off_policy"


def variants(toy):
    ppo = f"{toy.ppo} trainer.critic_warmup=0"
    return {
        "grpo": "",
        "ppo": ppo,
        "lora, kl": f"model.lora_adapter_path={toy.adapter} actor.use_kl_loss=true",
        "dynamic sampling": "algorithm.filter_groups.enable=true",
        "corrected": "algorithm.rollout_correction.rollout_is=token",
        "conversations": f"{toy.game} {KEY}.max_assistant_turns=6 {KEY}.max_turn_length=12",
    }


VARIANTS = ["grpo", "ppo", "lora, kl", "dynamic sampling", "corrected", "conversations"]


@pytest.mark.parametrize("name", harness.cases(VARIANTS, quick=["grpo"]))
def test_colocated_replays_and_resumes_with_responses_in_flight(toy, name):
    changes = f"{variants(toy)[name]} {COLOCATED} {V1}.colocate_async.num_warmup_batches=2"
    run = toy.train(changes, "trainer.save_freq=1")
    assert_replays_with_stale_tokens(run, toy.adapter if "lora" in name else None)
    spans = (set(x["policy_versions"]) for step in (2, 3, 4) for x in run.rollouts(step))
    in_flight = next(max(span) for span in spans if len(span) > 1)  # when that step was saved
    resumed = toy.train(changes, resumed_from(run, in_flight))
    harness.assert_same_tensors(resumed.state(), run.state())


@pytest.mark.slow
def test_a_second_run_is_the_same_whatever_is_validated_and_its_metrics_are_true(toy):
    run, second = toy.train(COLOCATED), toy.train(COLOCATED, f"data.val_files={toy.data}")
    harness.assert_same_tensors(second.state(), run.state())
    for step, line in enumerate(run.metrics, start=1):
        versions = [sample["policy_versions"] for sample in run.rollouts(step)]
        expected = {
            "trajectory_spans": [x[-1] - x[0] + 1 for x in versions],
            "trajectory_staleness": [step - 1 - x[-1] for x in versions],
            "trajectory_staleness_worst": [step - 1 - x[0] for x in versions],
        }
        for name, x in expected.items():
            found = [line[f"{OFF_POLICY}/{name}/{how}"] for how in ("min", "mean", "max")]
            assert found == pytest.approx([min(x), sum(x) / len(x), max(x)])


def test_the_plan_names_the_mode(toy, capsys):
    toy.train(COLOCATED, "--check")
    assert "Schedule   colocate_async" in capsys.readouterr().out


@pytest.mark.slow
def test_with_nothing_sent_ahead_no_token_is_stale(toy):
    run = toy.train(COLOCATED, f"{V1}.colocate_async.num_warmup_batches=0")
    assert run.series(f"{OFF_POLICY}/trajectory_staleness_worst/max") == [0] * 4
    assert_replays(run)


@pytest.mark.parametrize(("strategy", "ahead"), [("drop", 2), ("wait", 0.5), ("wait", 1)])
def test_the_staleness_limit_holds_and_no_prompt_is_lost_in_silence(toy, tmp_path, strategy, ahead):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.prompts(99))
    changes = f"""{COLOCATED} data.train_files={rows} data.shuffle=false data.max_response_length=90
        {V1}.colocate_async.num_warmup_batches={ahead} {LIMIT}_strategy={strategy}
        trainer.total_training_steps=6 {LIMIT}_threshold=2"""
    run, trained = toy.train(changes), collections.Counter()
    assert max(run.series(f"{OFF_POLICY}/trajectory_staleness_worst/max")) == 1
    for step in range(1, 7):
        counts = collections.Counter(int(x["origin"].split()[-1]) for x in run.rollouts(step))
        assert list(counts.values()) == [3] * 4 and not counts.keys() & trained.keys()
        trained += counts
    dropped = sum(run.series(f"{OFF_POLICY}/evicted_samples"))
    assert (dropped > 0) == (strategy == "drop")
    assert max(trained) <= 24 + dropped + 4 * ahead
    if strategy == "wait":
        assert set(range(1, 21)) <= trained.keys()


@given(st.integers(1, 3), st.integers(0, 6), st.integers(0, 2), st.randoms(use_true_random=False))
def test_under_wait_no_group_outlives_the_limit(size, ahead, slack, random):
    limit = 1 + math.ceil(ahead / size) + slack
    backlog = Backlog(size, limit, waits=True)
    launched = 0
    unfinished = []
    for step in range(1, 12):
        while len(backlog.groups) < size + ahead:
            backlog.groups.append(Group(launched, launched // 7, step, None, [], []))
            unfinished.append(launched)
            launched += 1
        while len(ready := backlog.ready(step, unfinished)) < size:
            unfinished.remove(random.choice(unfinished))
        assert all(step - group.sent_at + 1 <= limit for group in ready)
        backlog.remove(ready)
        assert all(x.epoch >= y.epoch for x in backlog.groups for y in ready)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (f"{SEPARATE} rollout.nnodes=0", "rollout.nnodes"),
        (SEPARATE, "rank"),
        (f"{SEPARATE} actor.ppo_mini_batch_size=4", "parameter_sync_step .* must equal"),
        (f"{COLOCATED} {LIMIT}_strategy=wait {LIMIT}_threshold=1", "threshold is 1"),
        (f"{COLOCATED} skip.rollout.enable=true skip.rollout.steps=[1]", "skip.rollout.enable"),
        (f"{V1}.trainer_mode=async", "trainer_mode.*colocate_async"),
    ],
)
def test_refused_by_name(toy, changes, words):
    with pytest.raises(ConfigError, match=words):
        toy.prepare(changes)


WAITING = """
import threading
from environments import Environment

turns, others_went_on = [], threading.Event()

class Waiting(Environment):
    '''One sample's first answer comes only once the others have had a second turn.'''

    def step(self, message):
        turns.append(self)
        if turns.count(self) == 2:
            others_went_on.set()
        if len(turns) == 1:
            assert others_went_on.wait(20)
        return super().step(message)
"""


@pytest.mark.slow
def test_conversations_do_not_wait_for_each_other(toy, tmp_path):
    (tmp_path / "waiting.py").write_text(WAITING)
    changes = f"{toy.game} trainer.total_training_steps=1"
    waiting = f"{KEY}.environment.path={tmp_path}/waiting.py {KEY}.environment.name=Waiting"
    run = toy.train(changes, waiting)
    assert run.series("multi_turn/errors") == [0] == run.series("multi_turn/timeouts")
    assert run.responses(1) == toy.train(changes).responses(1)


@pytest.mark.slow
def test_slices_change_no_sample(toy, monkeypatch):
    changes = f"{toy.game} {KEY}.max_turn_length=20 trainer.total_training_steps=1"
    whole = toy.train(changes)
    monkeypatch.setattr("picoverl.extensions.multi_turn.batch_stream.SLICE_TOKENS", 3)
    assert toy.train(changes).responses(1) == whole.responses(1)


PROGRAM = """import sys

import config, data  # the program's own
import picoverl

for name in ("first", "second"):
    picoverl.train({**config.SETTINGS, "trainer.default_local_dir": name})
assert sys.modules["data"] is data and "train_ppo" not in sys.modules
"""


@pytest.mark.slow
def test_it_runs_twice_in_a_program_with_its_own_config_and_data(toy, tmp_path):
    settings = {
        "model.path": str(toy.model),
        "data.train_files": str(toy.data),
        "data.train_batch_size": 4,
        "data.max_prompt_length": 32,
        "data.max_response_length": 12,
        "actor.ppo_mini_batch_size": 4,
        "algorithm.adv_estimator": "grpo",
        "rollout.name": "hf",
        "rollout.n": 3,
        "reward.custom_reward_function.path": str(harness.SCORERS),
        "reward.num_workers": 0,
        "trainer.total_training_steps": 2,
        "trainer.v1.trainer_mode": "colocate_async",
    }
    (tmp_path / "config.py").write_text(f"SETTINGS = {settings}")
    (tmp_path / "data.py").touch()
    (tmp_path / "program.py").write_text(PROGRAM)
    result = harness.execute([sys.executable, "program.py"], cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]

    first, second = harness.Run(tmp_path / "first"), harness.Run(tmp_path / "second")
    assert len(first.series("training/off_policy/evicted_samples")) == 2
    assert first.untimed_metrics() == second.untimed_metrics()


def launch_and_resume(toy, ranks, jobs):
    """Run each job, and then resume it from its second step. Return both runs, by name."""
    runs = {name: harness.Run(toy.folder()) for name in jobs}
    resumed = {name: harness.Run(toy.folder()) for name in jobs}
    arguments = []
    for name, job in jobs.items():
        arguments.append(toy.arguments(job, "trainer.save_freq=2", folder=runs[name].folder))
        arguments.append(
            toy.arguments(job, resumed_from(runs[name], 2), folder=resumed[name].folder)
        )
    harness.launch(ranks, arguments, toy.root)
    return {name: (runs[name], resumed[name]) for name in jobs}


@pytest.fixture(scope="module")
def separate(request, toy):
    jobs = {"grpo": SEPARATE}
    for name, changes in harness.selected(request, variants(toy)).items():
        jobs[name] = f"{changes} {SEPARATE}"
    jobs["validated"] = f"{SEPARATE} data.val_files={toy.data} trainer.test_freq=1"
    return launch_and_resume(toy, 2, jobs)


@pytest.mark.parametrize("name", harness.cases(VARIANTS, quick=["grpo", "ppo", "conversations"]))
def test_separate_replays_and_resumes(toy, separate, name):
    run, resumed = separate[name]
    assert_replays_with_stale_tokens(run, toy.adapter if "lora" in name else None)
    harness.assert_same_tensors(resumed.state(), run.state())


def test_separate_repeats_and_validates_the_current_weights(toy, separate):
    run, key = separate["validated"][0], "val-core/toy/reward/mean@1"
    harness.assert_same_tensors(run.state(), separate["grpo"][0].state())
    alone = f"{LONG} data.val_files={toy.data} trainer.val_only=true {resumed_from(run, 2)}"
    assert toy.train(alone).series(key) == run.series(key)[2:3]


@pytest.mark.parametrize(
    "mode", harness.cases(["colocate_async", "separate_async"], ["colocate_async"])
)
def test_the_second_releases_checkpoint_resumes_with_its_groups_in_flight(second_release, mode):
    work = second_release.parent
    checkpoint = f"{mode}/global_step_2"
    shutil.copytree(second_release / checkpoint, checkpoint)
    arguments = [f"--config-path={checkpoint}", "--config-name=config"]
    if mode == "colocate_async":
        harness.train(arguments)
    else:
        command = harness.torchrun_command(2, harness.ROOT / "train_ppo.py", *arguments)
        result = harness.execute(command, cwd=work)
        assert result.returncode == 0, result.stderr[-6000:]
    harness.assert_as_stored(harness.Run(work / mode), second_release / mode, first_step=3)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hf", "vllm"])
@pytest.mark.parametrize(("mode", "ranks"), [("colocated", 1), ("colocated", 2), ("separate", 4)])
def test_on_several_ranks_and_both_engines(toy, engine, mode, ranks):
    if mode == "colocated":  # with one batch ahead, no conversation happens to be paused
        changes = f"{COLOCATED} {V1}.colocate_async.num_warmup_batches=2"
    else:
        changes = f"{SEPARATE} rollout.n_gpus_per_node=2"
    if engine == "vllm":
        changes += f" {VLLM}"
    jobs = {name: f"{variants(toy)[name]} {changes}" for name in ("ppo", "conversations")}
    for run, resumed in launch_and_resume(toy, ranks, jobs).values():
        assert_replays_with_stale_tokens(run)
        harness.assert_same_tensors(resumed.state(), run.state())


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("how", ["error", "signal"])
def test_trouble_on_either_side_ends_both_with_a_step_saved(toy, separate, how, rank):
    folder, jobs = toy.folder(), toy.root / "trouble.json"
    harness.write_json(jobs, [[f"troubled:{how}:{rank}", *toy.arguments(SEPARATE, folder=folder)]])
    result = harness.execute(harness.torchrun_command(2, harness.ROOT / "tests/jobs.py", jobs), 120)
    assert result.returncode != 0 and ("Injected" if how == "error" else "SIGTERM") in result.stderr
    assert len(list(folder.glob("global_step_[123]"))) == 1 and not (folder / "hf").exists()
    harness.launch(2, [toy.arguments(SEPARATE, folder=folder)], toy.root)
    harness.assert_same_tensors(harness.Run(folder).state(), separate["grpo"][0].state())
