"""A conversation whose environment fails is a failed sample, and a tool's error is not."""

import statistics
from collections import defaultdict

import harness
import pytest
import yaml
from async_runs import COLOCATED, SEPARATE, resumed_from
from conversations import KEY, TOOLS, call, counts, heard
from scoring_helpers import NO_FUNCTION, user_file

from picoverl.errors import ConfigError

pytestmark = pytest.mark.device

PROCESS = f"{KEY}.isolation=process"
SCORED = "reward.error_score=-3"
IN_THREADS_AND_PROCESSES = ["", pytest.param(PROCESS, marks=pytest.mark.slow)]


def game(tmp_path, init="pass", reset="pass", step="pass"):
    """Return the overrides for a game of two turns, each of which costs 1."""
    code = f"""
        import itertools
        CALLS = itertools.count()
        class Environment:
            def __init__(self):
                {init}
            def reset(self):
                {reset}
                return "1"
            def step(self, message):
                {step}
                return "on", -1.0, False
    """
    return f"""{KEY}.enable=true {KEY}.environment.path={user_file(tmp_path, code)}
        {KEY}.max_assistant_turns=2 {NO_FUNCTION}"""


def played(play, script, changes, **options):
    batch = play(script, changes, **options)
    play.setup.interaction.close()
    return batch


@pytest.mark.parametrize("isolation", IN_THREADS_AND_PROCESSES)
@pytest.mark.parametrize(
    ("method", "code", "words"),
    [
        ("init", "raise OSError('full')", "__init__ failed with OSError: full"),
        ("reset", "1 / 0", "environment.call_reset=false"),
        ("step", "self.nothing", "step failed with AttributeError"),
        ("step", "raise SystemExit", "step failed with SystemExit"),
        ("step", "return None", "step returned"),
        ("step", "return '', float('nan'), True", "with a finite reward"),
    ],
)
def test_a_failure_ends_the_conversation(play, tmp_path, capsys, isolation, method, code, words):
    batch = played(play, ["a"], f"{game(tmp_path, **{method: code})} {isolation}", n=2)
    assert batch.failure == ["error"] * 2 and not batch.scored.any() and not batch.truncated.any()
    assert all(words in info["error"] for info in batch.info)
    assert heard(batch) == [] and counts(batch) == {"errors": 2}
    assert capsys.readouterr().err.count("ends as a failed sample") == 1


@pytest.mark.parametrize(
    ("step", "isolation", "failure", "words"),
    [
        ("threading.Event().wait(5)", "", "timeout", f"{KEY}.timeout"),
        ("re.match('(a+)+$', 'a' * 60 + 'b')", PROCESS, "timeout", f"{KEY}.timeout"),
        ("os.abort()", PROCESS, "error", "Crash: exit status -6"),
    ],
)
def test_a_hang_or_a_crash_gets_the_score_set_for_it(
    play, tmp_path, step, isolation, failure, words
):
    changes = game(tmp_path, step=f"if message == 'b': {step}")
    changes += f" {isolation} {KEY}.timeout=0.5 reward.timeout_score=-5 reward.error_score=-7"
    batch = played(play, ["a", "b"], changes)
    assert batch.failure == [failure] and words in batch.info[0]["error"]
    assert batch.scored.all() and batch.scores == {"timeout": -5, "error": -7}[failure]


METHODS = '''
    class Environment:
        def act(self, how: str):
            """Act.

            Args:
                how: How.
            """
            self.how = how
            if how == "crash":
                os.abort()
            return 1 / (how != "raise")
        def get_reward(self):
            return None if self.how == "unusable" else -1
        def close(self):
            raise OSError("it is closed already")
'''


@pytest.mark.parametrize(
    ("how", "isolation", "failure"),
    [
        ("raise", "", ""),
        ("unusable", "", "error"),
        pytest.param("crash", PROCESS, "error", marks=pytest.mark.slow),
    ],
)
def test_methods_that_are_tools_may_raise(play, tmp_path, how, isolation, failure):
    changes = f"{KEY}.enable=true {KEY}.environment.path={user_file(tmp_path, METHODS)}"
    batch = played(play, [call("act", how=how), "."], f"{changes} {NO_FUNCTION} {isolation}")
    assert batch.failure == [failure]
    if not failure:
        assert batch.scores == -1 and "ZeroDivisionError" in heard(batch)[0]


@pytest.mark.parametrize("isolation", IN_THREADS_AND_PROCESSES)
def test_a_tool_can_say_that_the_fault_is_its_own(play, isolation):
    batch = played(play, [call("act", how="broken")], f"{TOOLS} {isolation}")
    assert batch.failure == ["error"] and "the service is down" in batch.info[0]["error"]


def tool_class(tmp_path, method, code, config=None):
    """Return the overrides for a tool named f, whose class has this one method."""
    (tmp_path / "broken.py").write_text(
        "from picoverl.tools import BaseTool, ToolResponse\n"
        f"class Tool(BaseTool):\n    async def {method}(self, *_, **__): {code}"
    )
    schema = {"function": {"name": "f"}}
    entry = {"class_name": "broken.Tool", "tool_schema": schema, "config": config}
    (tmp_path / "tools.yaml").write_text(yaml.safe_dump({"tools": [entry]}))
    return f"{KEY}.enable=true {KEY}.tool_config_path={tmp_path}/tools.yaml"


@pytest.mark.parametrize(
    ("method", "code", "words"),
    [
        ("create", "raise OSError('no place')", "create raised OSError: no place"),
        ("execute", "return 'text', 0.0, {}", "(ToolResponse, reward, metrics)"),
        ("execute", "return ToolResponse(), float('nan'), {}", "the reward is nan"),
    ],
)
def test_a_tool_class_that_is_broken_fails_the_sample(play, tmp_path, method, code, words):
    batch = play([call("f")], tool_class(tmp_path, method, code))
    assert batch.failure == ["error"] and words in batch.info[0]["error"]


@pytest.mark.parametrize("method", ["create", "execute"])
def test_an_error_does_not_pass_on_a_tools_secrets(play, tmp_path, monkeypatch, capsys, method):
    monkeypatch.setenv("TOOL_ACCOUNT", "from-the-environment-1")
    config = {"api_key": "typed-in-the-file-2", "account": "${oc.env:TOOL_ACCOUNT}"}
    changes = tool_class(tmp_path, method, "raise OSError(f'refused {self.config}')", config)
    batch = play([call("f"), "."], changes)
    written = f"{batch.messages} {batch.info}"
    assert "refused" in written
    written += capsys.readouterr().err
    assert "environment-1" not in written and "file-2" not in written


# Real training


def unreliable(toy):
    return f"{toy.game} {KEY}.environment.name=Unreliable {NO_FUNCTION} rollout.n=4"


def assert_failures_are_left_out(run, steps):
    """Compare the advantages with GRPO's over the samples that did not fail."""
    failures = 0
    for step in steps:
        groups = defaultdict(list)
        for sample in run.rollouts(step):
            if "error" in sample["info"]:
                failures += 1
                assert not any(sample["advantages"])
            else:
                groups[sample["group"]].append(sample)
        for group in groups.values():
            scores = [sample["score"] for sample in group]
            for sample in group:
                expected = 0.0
                if len(group) > 1:
                    spread = statistics.stdev(scores) + 1e-6
                    expected = (sample["score"] - statistics.mean(scores)) / spread
                assert sample["advantages"][0] == pytest.approx(expected, abs=1e-4)
    assert failures > 0
    return failures


def test_a_dead_sandbox_earns_no_advantage(toy):
    run = toy.train(unreliable(toy))
    assert assert_failures_are_left_out(run, [1, 2]) == sum(run.series("multi_turn/errors"))


def test_a_step_that_always_raises_ends_the_run(toy, tmp_path):
    folder = toy.folder()
    changes = f"{game(tmp_path, step='self.nothing')} trainer.total_training_steps=6"
    with pytest.raises(ConfigError, match="AttributeError.*nothing"):
        toy.train(changes, folder=folder)
    assert len(harness.Run(folder).metrics) <= 3 and not (folder / "hf").exists()


@pytest.mark.parametrize("changes", harness.cases(["", SCORED, "ppo"], [SCORED]))
def test_a_reset_that_fails_for_part_of_a_group(toy, tmp_path, changes):
    settings = game(tmp_path, reset="assert next(CALLS) % 3")
    run = toy.train(toy.game, toy.ppo if changes == "ppo" else changes, settings)
    samples = run.rollouts(1)
    assert sum("error" in sample["info"] for sample in samples) == 4
    assert max(run.series("rollout_corr/logprob_diff_max")) < 1e-4
    assert all(tensor.isfinite().all() for tensor in run.state().values())


def test_a_reset_that_returns_its_state_is_not_shown_unasked(toy, tmp_path):
    with pytest.raises(ConfigError, match="call_reset: reset returned a dict"):
        toy.train(toy.game, game(tmp_path, reset="return {'secret': 7}"))


@pytest.mark.slow
def test_failures_outlast_a_pause_and_a_resume(toy):
    changes = f"{COLOCATED} {unreliable(toy)} trainer.save_freq=1"
    unbroken = toy.train(changes)
    assert_failures_are_left_out(unbroken, [1, 2, 3, 4])
    assert '"failure", "error"' in (unbroken.folder / "global_step_2/stateful.json").read_text()

    resumed = toy.train(changes, resumed_from(unbroken, 2))
    assert resumed.rollouts(3) == unbroken.rollouts(3)
    harness.assert_same_tensors(resumed.state(), unbroken.state())


@pytest.mark.slow
def test_a_game_that_cannot_be_restored_is_not_scored(toy, tmp_path, monkeypatch):
    varying = game(tmp_path, reset="import os; return os.environ.get('OPENING', '1')")
    changes = f"""{COLOCATED} {toy.game} {varying} {KEY}.max_assistant_turns=4
        trainer.save_freq=1 trainer.total_training_steps=2"""
    first = toy.train(changes)
    monkeypatch.setenv("OPENING", "2")  # an edit of the file would restart the groups instead
    samples = toy.train(changes, resumed_from(first, 1)).rollouts(2)
    assert any("another text" in sample["info"].get("error", "") for sample in samples)


@pytest.mark.slow
def test_failures_on_two_ranks(toy):
    changes = unreliable(toy)
    runs = toy.launch(2, {"sync": changes, "async": f"{COLOCATED} {changes}"})
    runs |= toy.launch(2, {"separate": f"{SEPARATE} {changes}"})
    for run in runs.values():
        assert_failures_are_left_out(run, [1, 2])
    alone = toy.train(changes)
    for field in ("info", "score", "messages"):
        assert [s[field] for s in runs["sync"].rollouts(1)] == [s[field] for s in alone.rollouts(1)]


@pytest.mark.slow
def test_failures_with_dynamic_sampling_and_validation(toy):
    run = toy.train(
        unreliable(toy),
        "algorithm.filter_groups.enable=true data.gen_batch_size=3",
        f"data.val_files={toy.data}",
    )
    assert_failures_are_left_out(run, [1, 2])


@pytest.mark.slow
def test_a_rollout_dump_keeps_its_failures(toy, tmp_path):
    changes = f"""{unreliable(toy)} skip.rollout.enable=true skip.rollout.steps=[1,2]
        skip.rollout.dump_dir={tmp_path}"""
    dumping, reusing = toy.train(changes), toy.train(changes)
    assert assert_failures_are_left_out(reusing, [1]) == assert_failures_are_left_out(dumping, [1])


@pytest.mark.slow
def test_a_greedy_baseline_that_fails(toy):
    run = toy.train(unreliable(toy), "algorithm.adv_estimator=remax")
    failed = [sample for sample in run.rollouts(1) if "error" in sample["info"]]
    assert failed and not any(any(sample["advantages"]) for sample in failed)
    assert all(tensor.isfinite().all() for tensor in run.state().values())
