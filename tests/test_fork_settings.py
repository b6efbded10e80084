"""A fork can add a setting of any ordinary type, under any name."""

import contextlib
import datetime
import itertools
from dataclasses import replace
from pathlib import Path

import forks
import pytest

from picoverl.errors import ConfigError
from picoverl.settings.loader import to_yaml

IMPORTS = "import datetime, enum\nColour = enum.Enum('Colour', 'red green')\nCONFIG_DIR ="


@pytest.fixture
def config_with(tmp_path):
    """Return a function that imports config.py with some edits."""
    with contextlib.ExitStack() as stack:
        folders = (tmp_path / f"fork{number}" for number in itertools.count())

        def edit(*edits):
            edits = [("config.py", "CONFIG_DIR =", IMPORTS), *edits]
            stack.enter_context(forks.imported(forks.copy(next(folders), *edits)))
            import config

            return config

        yield edit


def new_field(line, before='    mode: Literal["async"]'):
    return "config.py", before, f'    {line}\n    """My own words."""\n{before}'


TYPES = [
    ("Path = Path('x')", "a/0123", Path("a/0123"), "[a,b]"),
    ("Path | None = None", "007", Path("007"), "[a,b]"),
    ("list[int] = field(default_factory=list)", "[1,-2]", [1, -2], "[1,x]"),
    ("list[Path] | None = None", "[a,b]", [Path("a"), Path("b")], "{a:b}"),
    ("set[str] = field(default_factory=set)", "[b,a]", {"a", "b"}, "[[a]]"),
    ("dict[str, float] = field(default_factory=dict)", "{a:1}", {"a": 1.0}, "{a:x}"),
    ("Literal['a', 'b'] = 'a'", "b", "b", "c"),
    ("Literal[1, 2] = 1", "2", 2, "3"),
    ("'tuple[int, str]' = (1, 'a')", "[2,03]", (2, "03"), "[2]"),
    ("datetime.date | None = None", "2026-01-02", datetime.date(2026, 1, 2), "soon"),
]


@pytest.mark.parametrize(
    ("declared", "text", "value", "bad"),
    [*TYPES[:3], *(pytest.param(*case, marks=pytest.mark.slow) for case in TYPES[3:])],
    ids=[case[0] for case in TYPES],
)
def test_a_field_of_any_ordinary_type(config_with, tmp_path, declared, text, value, bad):
    config = config_with(new_field(f"mine: {declared}"))
    made = config.from_command_line(["--rollout.mine", text]).config
    assert made.rollout.mine == value and type(made.rollout.mine) is type(value)
    (tmp_path / "saved.yaml").write_text(to_yaml(made))
    (tmp_path / "typed.yaml").write_text(f"rollout:\n  mine: {text.replace(':', ': ')}")
    assert config.from_command_line([f"rollout.mine={text}"]).config == made
    for name in ("saved", "typed"):
        read = config.from_command_line([f"--config-path={tmp_path}", f"--config-name={name}"])
        assert read.config.rollout.mine == value
    with pytest.raises(ConfigError, match="rollout.mine.*expected"):
        config.from_command_line([f"rollout.mine={bad}"])


def test_an_enum_has_its_help_and_is_stored(config_with, capsys, toy):
    config = config_with(new_field("mine: Colour = Colour.red"), new_field("where: Path = Path()"))
    with pytest.raises(SystemExit):
        config.from_command_line(["--help"])
    text = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "--rollout.mine {red,green} My own words. (default: red)" in text
    assert toy.command("--rollout.mine green").config.rollout.mine is config.Colour.green
    run = toy.train("rollout.mine=green rollout.where=/a trainer.save_freq=2")
    assert (run.config["rollout"]["mine"], run.config["rollout"]["where"]) == ("green", "/a")


def test_a_field_with_a_name_of_verls(config_with, capsys):
    names = ["seed", "max_model_len", "repetition_penalty", "prompt_length"]
    config = config_with(*(new_field(f"{name}: int = 1") for name in names))
    for form in ("rollout.{}=7", "+actor_rollout_ref.rollout.{}=7", "--rollout.{}=7"):
        arguments = [form.format(name) for name in names]
        references = ",".join(f"${{rollout.{name}}}" for name in names)
        made = config.from_command_line(
            [*arguments, f"global_profiler.steps=[{references}]"]
        ).config
        assert [getattr(made.rollout, name) for name in names] == [7] * 4
        assert made.global_profiler.steps == (7,) * 4
        assert (made.trainer.seed, made.data.max_prompt_length) == (0, 64)
    assert capsys.readouterr().err == ""
    for name in names:
        with pytest.raises(SystemExit):
            config.from_command_line([f"--explain=rollout.{name}"])
        assert capsys.readouterr().out.startswith(f"rollout.{name} = 1")


def test_a_mapping_with_a_name_of_verls(config_with):
    config = config_with(
        new_field("sglang: dict[str, Any] = field(default_factory=dict)", "    vllm: ")
    )
    made = config.from_command_line(["actor_rollout_ref.rollout.engine_kwargs.sglang.a=1"]).config
    assert made.rollout.engine_kwargs.sglang == {"a": 1}


def test_a_choice_with_a_name_of_verls(config_with):
    config = config_with(
        ("config.py", '"auto", "vllm", "hf"', '"auto", "vllm", "sglang", "hf"'),
        ("config.py", '"console", "tensorboard"', '"console", "mlflow", "tensorboard"'),
        ("config.py", '"naive", "dapo"', '"naive", "prime", "dapo"'),
    )
    words = "rollout.name=sglang trainer.logger=[mlflow,swanlab] reward.reward_manager.name=prime"
    made = config.from_command_line(words.split()).config
    assert (made.rollout.name, made.trainer.logger) == ("sglang", ("mlflow",))
    assert made.reward.reward_manager.name == "prime"


def test_no_warning_of_what_a_fork_has_added(config_with, toy, capsys):
    mine = """@estimator("mine")
def mine(rewards, mask, cfg):
    return lambda_returns(rewards, mask, cfg.gamma)
"""
    config_with(
        ("algos.py", "# The KL to the reference\n", mine),
        new_field("tau_mine: int = 0", "    tau_pos:"),
        new_field("lambda_mine: int = 0", "    gamma:"),
        new_field("mine: int = 0", "    cliprange_value:"),
    )
    added = "actor.tau_mine=1 algorithm.lambda_mine=1 critic.mine=1 algorithm.gamma=0.5 --check"
    for estimator, warned in (("mine", []), ("grpo", ["algorithm.gamma"])):
        import train_ppo

        train_ppo.main(toy.command(added, f"algorithm.adv_estimator={estimator}"))
        keys = [line.split()[1] for line in capsys.readouterr().err.splitlines()]
        # A new field has no condition but its section's, and this run has no critic.
        assert keys == ["critic.optim.eps", "critic.mine", *warned]


def test_a_fork_declares_when_a_setting_has_an_effect(config_with, toy, capsys):
    config_with(
        ("config.py", 'for_estimators("gae", "rein', 'for_estimators("grpo", "gae", "rein'),
        new_field('mine: Annotated[int, only_if("ignore_eos")] = 0'),
    )
    import train_ppo

    train_ppo.main(toy.command("algorithm.gamma=0.5 algorithm.lam=0.5 rollout.mine=1 --check"))
    said = capsys.readouterr().err
    assert "algorithm.lam has no effect" in said and "gamma" not in said
    assert "rollout.mine has no effect in this run: rollout.ignore_eos is false." in said


def test_a_config_made_in_python_is_complete():
    import config

    files = config.DataConfig(train_files=("x",))
    assert config.Config(data=files) == config.from_command_line(["data.train_files=x"]).config
    made = config.Config(
        model=config.ModelConfig(path="a ${b}"),
        actor=config.ActorConfig(clip_ratio=0.3, clip_ratio_high=0.4, ppo_epochs=3),
    )
    assert (made.actor.clip_ratio_low, made.actor.clip_ratio_high) == (0.3, 0.4)
    assert (made.critic.model.path, made.critic.ppo_epochs) == ("a ${b}", 3)
    assert replace(made, critic=config.CriticConfig(ppo_epochs=2)).critic.ppo_epochs == 2
    assert "???" not in to_yaml(made)
