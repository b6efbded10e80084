"""A secret, or a value from the environment, reaches its user's code and nothing else."""

import dataclasses
import hashlib
import json
import shutil
import sys

import harness
import pytest

import config
import picoverl
import train_ppo
from picoverl import redaction
from picoverl.cli.evaluate import evaluate
from picoverl.cli.export import export
from picoverl.cli.report import report
from picoverl.errors import ConfigError
from picoverl.redaction import redact
from picoverl.settings import schema, secrets
from picoverl.settings.loader import to_yaml

KEY, NEW_KEY = "sk-7Hq2xVb91LmZ0pTa", "sk-Rotated55Kd83nWe1"
FUNCTION = "reward.custom_reward_function"
KWARGS = f"{FUNCTION}.reward_kwargs"
SCORERS = harness.ROOT / "tests" / "secret_scorers.py"
FROM_ENVIRONMENT = f"{KWARGS}.api_key=${{oc.env:JUDGE_KEY}}"
TYPED = f"{KWARGS}.api_key={KEY}"
JUDGE = f"{FUNCTION}.path={SCORERS} {FUNCTION}.name=quoting"
RIGHT_KEY = f"{KWARGS}.key_hash={hashlib.sha256(KEY.encode()).hexdigest()}"


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    monkeypatch.setattr(redaction, "_stand_ins", {})
    monkeypatch.setenv("JUDGE_KEY", KEY)
    monkeypatch.setenv("SEED", "3")


def load(*words):
    return config.from_command_line(words).config


def reload(made, folder, *words):
    (folder / "config.yaml").write_text(to_yaml(made))
    return load(f"--config-path={folder}", "--config-name=config", *words)


def files_with(text, folder):
    paths = filter(lambda path: path.is_file(), folder.rglob("*"))
    return [str(path.relative_to(folder)) for path in paths if text.encode() in path.read_bytes()]


def printed(capture):
    return "".join(capture.readouterr())


# Saved settings


@pytest.mark.parametrize(
    "words",
    [
        [f"{KWARGS}.judge=${{oc.env:JUDGE_KEY}}"],
        [f"{KWARGS}.a=${{oc.env:JUDGE_KEY}}", f"{KWARGS}.b=${{.a}}", f"{KWARGS}.c=x${{.b}}y"],
        [f"{KWARGS}={{a:[1,{{b:'\\${{x}} C:\\\\${{oc.env:JUDGE_KEY}}'}}],c:${{.a}}}}"],
        [f"{KWARGS}.a=${{oc.env:UNSET,${{oc.select:nothing,${{oc.env:JUDGE_KEY}}}}}}"],
        [f"{KWARGS}.name=JUDGE_KEY", f"{KWARGS}.a=${{oc.env:${{.name}}}}"],
        [f"{KWARGS}.api_key=${{oc.env:JUDGE_KEY,{NEW_KEY}}}"],
        ["rollout.server_urls=['http://me:${oc.env:JUDGE_KEY}@localhost:1']"],
        ["data.val_files=${oc.env:JUDGE_KEY}/rows.jsonl", "model.path=${oc.env:JUDGE_KEY}"],
    ],
)
def test_a_saved_config_keeps_the_reference(words, tmp_path):
    made = load(*words)
    text = to_yaml(made)
    assert KEY in repr(made)
    assert "${oc.env:JUDGE_KEY}" in text and KEY not in text and NEW_KEY not in text
    assert KEY not in json.dumps([secrets.safe_settings(made), secrets.digests(made)])
    again = reload(made, tmp_path)
    assert again == made and to_yaml(again) == text


def test_a_reference_lasts_as_long_as_its_value(monkeypatch):
    monkeypatch.setenv("OUT", "/scratch/me/")
    made = load("trainer.seed=${oc.env:SEED}", "trainer.default_local_dir=${oc.env:OUT}/runs")
    made = dataclasses.replace(made, model_engine="ddp")
    made = schema.replaced(made, {"trainer.default_local_dir": "/scratch/me/runs/0"})
    safe = secrets.safe_settings(made)
    assert (made.trainer.seed, safe["trainer.seed"]) == (3, "${oc.env:SEED}")
    assert safe["trainer.default_local_dir"] == "${oc.env:OUT}/runs/0"
    assert secrets.safe_settings(schema.replaced(made, {"trainer.seed": 4}))["trainer.seed"] == 4


def test_a_default_that_was_used_is_saved_as_a_value():
    assert secrets.safe_settings(load("rollout.n=${oc.env:UNSET,5}"))["rollout.n"] == 5


SECRET_NAMES = """key token password secret api_key judge_key OPENAI_API_KEY apiKey hf_token key_2
    access_token client_secret headers.Authorization headers.X-Api-Key db_passwd credentials.user
    aws_secret_access_key api_key_backup judge_keys auth_header authorization_header db_pass"""
OTHER_NAMES = """answer_key prompt_key sort_key pad_token eos_token max_tokens stop_tokens tokenizer
    keyword monkey api_key_file api_key_env token_budget author pass_rate"""


def test_a_name_marks_a_secret():
    given = {f"{KWARGS}.{name}": "hunter2" for name in SECRET_NAMES.split()}
    text = to_yaml(config.load(given | {f"{KWARGS}.teacher_key": KEY}))
    assert [line for line in text.splitlines() if "hunter2" in line or KEY in line] == []


def test_a_generated_key_is_a_secret_under_any_name():
    given = {"openaikey": "0123456789abcdef" * 2, "judge": "sk-proj-4bc1dEf2gh3ijk4lmn"}
    text = to_yaml(config.load({f"{KWARGS}.{name}": key for name, key in given.items()}))
    assert not any(key in text for key in given.values())
    key = "Zq81hTn4LmPw77xY"
    given = {"openai_key_prod": key, "token_hf": key, "tokens": [key], "url": f"htp:/u:{key}@host"}
    given |= {"options": f'{{"api_key": "{key}"}}', "dsn": f"host=db password={key}"}
    for name, value in given.items():
        assert key not in to_yaml(config.load({f"{KWARGS}.{name}": value})), name


def test_columns_and_vocabulary_are_no_secrets(tmp_path):
    given = {f"{KWARGS}.{name}": "hunter2" for name in OTHER_NAMES.split()}
    given |= {f"{KWARGS}.token": "<|im_end|>", f"{KWARGS}.key": 7, f"{KWARGS}.use_token": True}
    given |= {f"{KWARGS}.api_key": None, "distillation.teacher_models.maths.key": "gsm8k"}
    given |= {f"{KWARGS}.min_pass": 3, f"{KWARGS}.required_keys": ["answer", "reasoning"]}
    made = config.load(given)
    assert reload(made, tmp_path) == made
    assert [key for key in schema.values(made) if secrets.marks_secret((key,))] == []


@pytest.mark.parametrize(
    ("words", "asked_for"),
    [
        ([TYPED], f"{KWARGS}.api_key"),
        ([f"{KWARGS}.password=4711", f"{KWARGS}.login=me:${{.password}}"], f"{KWARGS}.password"),
        ([f"{KWARGS}.api_keys=[{KEY}]"], f"{KWARGS}.api_keys.0"),
        ([f"{KWARGS}.header='Authorization: Bearer {KEY}'"], f"{KWARGS}.header"),
        ([f"reward.sandbox_fusion.url=http://me:{KEY}@localhost/run"], "reward.sandbox_fusion.url"),
        ([f"{KWARGS}.url=https://localhost/?n=1&key={KEY}"], f"{KWARGS}.url"),
        ([f"rollout.server_urls=[http://{KEY}@localhost]"], "rollout.server_urls.0"),
    ],
)
def test_a_typed_secret_is_asked_for_again(words, asked_for, tmp_path):
    made = load(*words)
    assert KEY not in to_yaml(made) and "4711" not in to_yaml(made)
    with pytest.raises(ConfigError, match=f"^{asked_for} holds a secret"):
        reload(made, tmp_path)
    assert reload(made, tmp_path, words[0]) == made


def test_a_secret_is_withheld_under_a_second_name_too():
    assert KEY not in to_yaml(load(TYPED, f"{KWARGS}.command='judge -k {KEY}'"))


def test_a_missing_item_never_reaches_the_users_code():
    with pytest.raises(ConfigError, match=f"{KWARGS}.api_key is still"):
        load(f"{KWARGS}.api_key=???")


# Messages


@pytest.mark.parametrize("given", [TYPED, FROM_ENVIRONMENT, f"{KWARGS}.token=${{oc.env:X,{KEY}}}"])
@pytest.mark.parametrize("option", ["--cfg job", "--cfg job --resolve", f"--explain {KWARGS}"])
def test_an_inspection_shows_no_secret(given, option, capsys):
    with pytest.raises(SystemExit):
        load(f"{KWARGS}.api_key=abc", given, f"{KWARGS}.password=xyz", *option.split())
    text = printed(capsys)
    assert "api_key" in text and not any(secret in text for secret in (KEY, "abc", "xyz"))


@pytest.mark.parametrize(
    "words",
    [
        ["reward.api_key=xyz"],
        ["--reward.api-key", "xyz"],
        [f"{KWARGS}={{api_key:xyz"],
        [f"{FUNCTION}.kwargs={{'api_key': 'xyz'}}"],
        [f"{KWARGS}.api_key:xyz"],
        [rf"{KWARGS}.api_key=xyz\("],
        ["reward.judge_url=http://me:xyz@localhost"],
        ["rollout.n=${oc.env:JUDGE_KEY}"],
        [TYPED, f"rollout.n=${{{KWARGS}.api_key}}"],
        [f"actor_rollout_ref.model.hf_config_path=https://localhost/?token={KEY}"],
    ],
)
def test_a_refusal_quotes_no_secret(words):
    with pytest.raises(ConfigError) as refusal:
        load(*words)
    assert "xyz" not in repr(refusal.value) and KEY not in repr(refusal.value)


def test_ordinary_values_garble_nothing(monkeypatch):
    monkeypatch.setenv("NAME", "validation")
    monkeypatch.setenv("RATE", "0.000001")
    words = ["trainer.experiment_name=${oc.env:NAME}", "actor.optim.lr=${oc.env:RATE}"]
    load(*words, "trainer.seed=${oc.env:SEED}", f"{KWARGS}.api_key=test", f"{KWARGS}.secret=banana")
    text = "step 3 of validation on test.jsonl: 0.000001 bananas"
    assert redact(text) == text
    assert redact("It is banana.") == "It is ${secret:withheld}."
    assert redact("It is banana.", is_data=True) == "It is banana."


def test_a_secret_is_hidden_in_other_spellings(monkeypatch):
    monkeypatch.setenv("JUDGE_URL", "http://me:p%40ssw0rd@localhost")
    config.load({f"{KWARGS}.password": 'a"b/c\\d e\n', f"{KWARGS}.url": "${oc.env:JUDGE_URL}"})
    for text in ('a"b/c\\d e', json.dumps('a"b/c\\d e'), "a%22b%2Fc%5Cd%20e", "me:p@ssw0rd"):
        assert secrets.WITHHELD in redact(text)


# Runs


def test_a_key_from_the_environment_is_in_no_file_and_the_run_repeats(toy, capfd, monkeypatch):
    changes = f"trainer.save_freq=1 data.val_files={toy.data} trainer.seed=${{oc.env:SEED}}"
    changes += f" {JUDGE} {FROM_ENVIRONMENT}"
    run = toy.train(changes, RIGHT_KEY)
    assert run.rollouts(1)[0]["info"] == {"request": {"headers": ["Bearer ${oc.env:JUDGE_KEY}"]}}
    folder = toy.folder()
    saved = [f"--config-path={run.folder}", "--config-name=config", "trainer.rollout_data_dir=null"]
    again = harness.train([*saved, f"trainer.default_local_dir={folder}"])
    assert again.untimed_metrics() == run.untimed_metrics()

    monkeypatch.setenv("SEED", "4")
    with pytest.raises(ConfigError, match="trainer.seed"):
        toy.train(changes, RIGHT_KEY, "trainer.total_training_steps=3", folder=run.folder)
    monkeypatch.delenv("JUDGE_KEY")
    monkeypatch.delenv("SEED")
    report([run.folder], output=folder / "report.html")
    export(run.folder / "global_step_2", folder / "exported")
    assert files_with(KEY, run.folder) == files_with(KEY, folder) == []
    assert KEY not in printed(capfd)


def test_a_typed_key_gets_to_no_logger(toy, monkeypatch, tmp_path):
    import wandb

    for name in ("CACHE", "CONFIG", "DATA", "ARTIFACT"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(sys, "argv", ["train_ppo.py", TYPED])  # wandb records it by default
    changes = f"data.val_files={toy.data} trainer.log_val_generations=2"
    run = toy.train(JUDGE, TYPED, RIGHT_KEY, changes, "trainer.logger=[wandb,tensorboard]")
    wandb.teardown()
    assert any(name.endswith(".wandb") for name in files_with("api_key", run.folder))
    assert files_with(KEY, run.folder) == files_with(KEY, tmp_path) == []


@pytest.mark.slow
def test_a_run_with_a_typed_key_resumes_with_a_new_one_and_eval_asks_for_it(toy, capfd):
    run = toy.train(JUDGE, TYPED, f"trainer.save_freq=2 data.val_files={toy.data}")
    with pytest.raises(ConfigError, match=f"{KWARGS}.api_key holds a secret"):
        evaluate([str(run.folder)])
    changes = f"trainer.save_freq=2 data.val_files={toy.data} trainer.total_training_steps=3"
    toy.train(JUDGE, f"{KWARGS}.api_key={NEW_KEY}", changes, folder=run.folder)
    text = printed(capfd)
    assert "total_training_steps was 2" in text and "reward_kwargs" not in text
    assert files_with(KEY, run.folder) == files_with(NEW_KEY, run.folder) == []


def test_a_scorers_error_does_not_quote_the_key_in_python(toy):
    settings = dict(word.split("=", 1) for word in toy.arguments(JUDGE, TYPED))
    with pytest.raises(Exception, match="is no key of ours") as failure:
        picoverl.train(settings | {f"{FUNCTION}.name": "refused", "reward.max_retries": 0})
    assert KEY not in str(failure.getrepr(style="native"))


@pytest.mark.slow
def test_a_scorers_error_does_not_quote_the_key_on_two_ranks(toy):
    folder = toy.folder()
    changes = f"{FUNCTION}.name=refused reward.num_workers=1 trainer.total_training_steps=5"
    arguments = toy.arguments(JUDGE, FROM_ENVIRONMENT, changes, folder=folder)
    result = harness.execute(harness.torchrun_command(2, "train_ppo.py", *arguments))
    assert result.returncode != 0 and "is no key of ours" in result.stderr
    assert KEY not in result.stdout + result.stderr and files_with(KEY, folder) == []


FEATURES = {
    "lora": "model.lora_rank=2 trainer.metric_for_best_model=val-core/toy/reward/mean@1",
    "async": "trainer.v1.trainer_mode=colocate_async",
    "dumps": "skip.rollout.enable=true skip.rollout.steps=[1,2]"
    " skip.rollout.dump_dir=${trainer.default_local_dir}/dumps",
    "ppo": "algorithm.adv_estimator=gae",
    "failures": f"{FUNCTION}.name=flaky reward.error_score=0 reward.num_workers=1",
    "sweep": f"--multirun {KWARGS}.api_key={KEY},{NEW_KEY} trainer.seed=${{oc.env:SEED}},4",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FEATURES)
def test_neither_keys_nor_paths_from_the_environment_are_written(toy, name, monkeypatch, capfd):
    private = toy.folder() / "private-4e1f"
    shutil.copytree(toy.model, private / "model")
    shutil.copy(toy.data, private / "rows.jsonl")
    monkeypatch.setenv("PRIVATE", str(private))
    changes = """model.path=${oc.env:PRIVATE}/model data.train_files=${oc.env:PRIVATE}/rows.jsonl
        data.val_files=${data.train_files} trainer.default_local_dir=${oc.env:PRIVATE}/run
        trainer.rollout_data_dir=${.default_local_dir}/rollouts trainer.save_freq=1"""
    arguments = toy.arguments(JUDGE, FROM_ENVIRONMENT, changes, FEATURES[name])
    folder = private / "run"
    for steps in (2, 3):
        words = [*arguments, f"trainer.total_training_steps={steps}"]
        train_ppo.main(config.from_command_line(words))
    if name != "sweep":
        evaluate([str(folder)])
    text = printed(capfd)
    if name != "sweep":
        export(folder / "global_step_3", folder / "exported")
    report([folder], output=folder / "report.html")

    for value in (KEY, NEW_KEY, private.name):
        assert files_with(value, folder) == []
        assert [line for line in text.splitlines() if value in line] == []


@pytest.mark.slow
def test_the_report_hides_a_key_that_a_release_wrote(toy, tmp_path):
    run = toy.train(JUDGE, TYPED)
    for path in [run.folder / "config.yaml", *run.folder.glob("samples/*")]:
        path.write_text(path.read_text().replace(secrets.WITHHELD, KEY))
    redaction._stand_ins.clear()
    report([run.folder, toy.train().folder], output=tmp_path / "report.html")
    assert files_with("api_key", tmp_path) == ["report.html"] and files_with(KEY, tmp_path) == []
