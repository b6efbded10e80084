"""A flag keeps the text that was typed, and a setting that has no effect is reported."""

import pytest

import config
from picoverl.settings import unused


@pytest.mark.parametrize("text", [r"Write maths as \(x\).", r"\[x\]", r"a\\b", r"C:\ d\,e", r"\{"])
def test_a_flag_keeps_its_backslashes(text, capsys):
    kwargs = "--reward.custom-reward-function.reward-kwargs.pattern"
    flags = ["--data.prompt-suffix", text, f"--data.system-prompt={text}", kwargs, text]
    made = config.from_command_line([*flags, "--data.val-files", text, text]).config
    assert made.data.prompt_suffix == made.data.system_prompt == text
    assert made.data.val_files == (text, text)
    assert made.reward.custom_reward_function.reward_kwargs == {"pattern": text}
    assert "backslashes" not in capsys.readouterr().err


def test_an_override_that_loses_backslashes_says_so(capsys):
    assert (
        config.from_command_line([r"data.prompt_suffix=\(x\)"]).config.data.prompt_suffix == "(x)"
    )
    assert "To keep the backslashes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("setting", "beside"),
    [
        ("trainer.total_epochs=3", ""),
        ("reward.gsm8k_method=strict", ""),
        ("rollout.val_kwargs.top_p=0.9", "data.val_files=x"),
        ("rollout.val_kwargs.do_sample=true", "data.val_files=x rollout.val_kwargs.temperature=0"),
        ("trainer.val_before_train=false", ""),
        ("rollout.multi_turn.isolation=process", ""),
        ("rollout.multi_turn.environment.name=Game", "rollout.multi_turn.enable=true"),
        ("reward.reward_kwargs.overlong_buffer_cfg.len=3", ""),
        ("reward.reward_model.add_rule_reward=true", "reward.reward_model.enable=true"),
    ],
)
def test_a_setting_without_effect_is_named(toy, setting, beside):
    command = toy.command(beside, setting)
    warnings = unused.warnings(command, config.make_plan(command.config, ()), "hf", False)
    assert any(line.startswith(f"{setting.partition('=')[0]} has no effect") for line in warnings)
