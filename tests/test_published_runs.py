"""The recipes that follow published runs, and the published score in the report."""

import html
import math
import re
from xml.etree import ElementTree

import harness
import pytest
import tiny
import transformers
from scoring_helpers import NO_FUNCTION, score
from test_report import table

import config
import train_ppo
from picoverl.cli import report
from picoverl.cli.results import Run
from picoverl.errors import ConfigError
from picoverl.metrics.validation import MEAN_KEY
from picoverl.run.history import History
from picoverl.settings import schema

CARD_GB = {"published_ppo": 40, "published_lora": 24}  # as docs/published.md states them
# From the settings that each run printed at the top of its log.
IN_BOTH_LOGS = {
    "model.path": "Qwen/Qwen2.5-0.5B-Instruct",
    "rollout.temperature": 1.0,
    "rollout.top_k": -1,
    "rollout.top_p": 1.0,
    "actor.ppo_mini_batch_size": 64,
    "actor.ppo_epochs": 1,
    "actor.clip_ratio": 0.2,
    "actor.entropy_coeff": 0.001,
    "actor.optim.clip_grad": 1.0,
    "actor.optim.lr_scheduler_type": "constant",
    "actor.optim.lr_warmup_steps_ratio": 0.0,
}
IN_THE_LOG = {
    "published_ppo": {
        "data.train_batch_size": 256,
        "data.max_prompt_length": 1024,
        "data.max_response_length": 512,
        "rollout.n": 1,
        "actor.optim.lr": 1e-6,
        "actor.shuffle": True,
        "critic.optim.lr": 1e-5,
        "critic.shuffle": True,
        "critic.ppo_mini_batch_size": 64,
        "critic.cliprange_value": 0.5,
        "critic.model.path": "Qwen/Qwen2.5-0.5B-Instruct",
        "algorithm.adv_estimator": "gae",
        "algorithm.gamma": 1.0,
        "algorithm.lam": 1.0,
        "algorithm.kl_penalty": "kl",
        "algorithm.kl_ctrl.type": "fixed",
        "algorithm.kl_ctrl.kl_coef": 0.001,
        "trainer.critic_warmup": 0,
        "trainer.total_training_steps": 435,
    },
    "published_lora": {
        "model.lora_rank": 32,
        "model.lora_alpha": 32,
        "model.target_modules": ("all-linear",),
        "data.train_batch_size": 64,
        "data.max_prompt_length": 512,
        "data.max_response_length": 1024,
        "data.shuffle": False,
        "rollout.n": 5,
        "actor.optim.lr": 3e-5,
        "actor.optim.weight_decay": 0.01,
        "actor.clip_ratio_c": 3.0,
        "actor.loss_agg_mode": "token-mean",
        "actor.use_kl_loss": True,
        "actor.kl_loss_coef": 0.001,
        "actor.kl_loss_type": "low_var_kl",
        "algorithm.adv_estimator": "grpo",
        "algorithm.norm_adv_by_std_in_grpo": True,
        "algorithm.use_kl_in_reward": False,
        "trainer.total_training_steps": 116,
    },
}
QWEN = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
    "architectures": ["Qwen2ForCausalLM"],
}
TABLE = "Published scores"


def recipe_config(name):
    return config.from_command_line(["--recipe", name]).config


@pytest.mark.parametrize("recipe", CARD_GB)
def test_a_recipe_has_the_settings_of_its_log(recipe):
    """Many of them are defaults here, or another recipe's, and could change unnoticed."""
    cfg = recipe_config(recipe)
    values, logged = schema.values(cfg), IN_BOTH_LOGS | IN_THE_LOG[recipe]
    assert {key: values[key] for key in logged} == logged
    assert cfg.rollout.val_temperature == 0 and cfg.reward.gsm8k_method == "first"

    manual = (harness.ROOT / "docs/published.md").read_text()
    for fact in (f"{cfg.published.score:.1%}", cfg.published.source, f"{CARD_GB[recipe]} GB"):
        assert fact in manual


def test_no_other_recipe_inherits_a_score():
    names = [path.stem for path in config.CONFIG_DIR.glob("recipe/*.yaml")]
    with_score = {name for name in names if recipe_config(name).published.score is not None}
    assert with_score == set(CARD_GB)


def test_the_first_answer_counts_whatever_follows(toy):
    responses = ["#### 1,800" + "####." * 70, "#### 1800\n#### 7", "#### 7\n#### 1800"]
    responses += ["#### 1800.", "1800"]
    samples = [(response, "1800") for response in responses]
    changes = f"{NO_FUNCTION} reward.gsm8k_method=first reward.num_workers=0"
    assert score(toy, samples, changes, source="openai/gsm8k").scores.tolist() == [1, 1, 0, 0, 0]


@pytest.mark.parametrize("recipe", CARD_GB)
def test_a_recipe_passes_the_check_for_its_card(recipe, tmp_path, monkeypatch, capfd):
    """The model is Qwen2.5-0.5B's config.json, with no weights."""
    model = tmp_path / "model"
    tiny.tokenizer().save_pretrained(model)
    transformers.Qwen2Config(**QWEN).save_pretrained(model)
    rows = [{"question": f"{n}+1?", "answer": f"#### {n + 1}"} for n in range(256)]
    data = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    words = f"""--recipe {recipe} trainer.n_gpus_per_node=1 --check model.path={model}
        data.train_files={data} data.val_files={data} trainer.default_local_dir={tmp_path}/run"""
    monkeypatch.setenv("PICOVERL_GPU_GB", str(CARD_GB[recipe]))
    train_ppo.main(config.from_command_line(words.split()))

    plan, warnings = capfd.readouterr()
    assert "1 on GPUs" in plan and "rollouts on vllm" in plan and "warning" not in warnings
    peak_gb = float(re.search(r"estimated for a rank: ([\d.]+) GB", plan)[1])
    assert 5 < peak_gb < CARD_GB[recipe]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", CARD_GB)
def test_a_recipe_takes_two_steps_and_its_report_has_the_score(recipe, gsm8k, tmp_path):
    model = tiny.save(tmp_path / "model", tiny.model("qwen2", max_position_embeddings=2048))
    words = f"""--recipe {recipe} model.path={model} rollout.name=hf reward.num_workers=0
        data.train_files={gsm8k}/train.jsonl data.val_files={gsm8k}/test.jsonl
        data.train_max_samples=16 data.val_max_samples=4 data.max_response_length=16
        data.train_batch_size=4 actor.ppo_mini_batch_size=2 trainer.total_training_steps=2
        trainer.default_local_dir={tmp_path}/run"""
    run = harness.train(words.split())
    norms = run.series("actor/grad_norm")
    assert len(norms) == 2 and min(norms) > 0
    assert len(run.series("critic/vf_loss")) == (2 if recipe == "published_ppo" else 0)
    has_adapter = any("lora_A" in name for name in run.gradients()[0])
    assert has_adapter == (recipe == "published_lora")

    published = recipe_config(recipe).published
    report.report([run.folder], tmp_path / "page.html")
    ((*stated, _, its_model, its_data),) = table((tmp_path / "page.html").read_text(), TABLE)
    assert stated == [f"{published.score:.3f}", published.label, published.source]
    assert its_model == str(model) and "test.jsonl" in its_data
    svg = report.chart("", MEAN_KEY, [Run.read(run.folder, "run")])
    assert f"published, {published.score}: verl's" in svg.decode()


# The report


def run_with(name, **published):
    """Return a run with two validations. With no arguments, it is as an earlier release's."""
    settings = {f"published.{key}": value for key, value in published.items()}
    metrics = {"val-core/toy/reward/mean@1": 0.1, "critic/score/mean": 0.1}
    lines = [metrics | {"step": step} for step in (0, 1)]
    return Run(name, settings, lines, {"train": [], "val": []}, History(), is_finished=True)


def test_each_score_is_drawn_once_and_only_on_the_validation_chart(monkeypatch):
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda it, *_, **__: figures.append(it))
    runs = [run_with(name, score=0.5, label="theirs") for name in ("a", "b")]
    runs += [run_with("c", score=0, label="_chance"), run_with("old")]
    runs += [run_with("removed", score=None, label="theirs")]
    report.chart("", MEAN_KEY, runs)
    report.chart("", "critic/score/mean", runs)

    validation, training = (figure.axes[0] for figure in figures)
    levels = [list(line.get_ydata()) for line in validation.lines[len(runs) :]]
    assert levels == [[0.5, 0.5], [0, 0]]
    labels = [text.get_text() for text in validation.get_legend().get_texts()]
    assert labels == ["published, 0.5: theirs", "published, 0: _chance"]
    assert validation.get_ylim()[1] > 0.5  # though no run comes near it
    assert len(training.lines) == len(runs) and training.get_legend() is None


@pytest.mark.parametrize("score, label", [("41%", "a"), (math.inf, "a"), (True, "a"), (0.4, None)])
def test_the_report_refuses_a_badly_edited_score(score, label):
    with pytest.raises(ConfigError, match=r"config\.yaml of mine, published\.score"):
        report.page([run_with("mine", score=score, label=label)])


def test_a_label_and_a_source_are_only_text(monkeypatch):
    label = "--><script>x</script> $\\frac$ \x1b" + " long" * 100
    source = 'javascript:x"><a href="y">'
    runs = [run_with("a", score=0.5, label=label, source=source)]
    svg = ElementTree.fromstring(report.chart("", MEAN_KEY, runs))
    assert not [element for element in svg.iter() if element.tag.endswith("script")]

    monkeypatch.setattr(report, "_charts", lambda runs: "")
    page = report.page(runs)
    assert html.escape(source) in page and "<script" not in page and "<a " not in page


def test_a_score_needs_a_label(toy):
    with pytest.raises(ConfigError, match=r"published\.score needs published\.label"):
        toy.prepare(f"data.val_files={toy.data} published.score=0")


@pytest.mark.slow
def test_another_score_is_the_same_training(toy, tmp_path, capfd):
    data = tiny.write_rows(tmp_path / "val.jsonl", tiny.prompts()[:2])
    short = f"data.val_files={data} data.max_response_length=4 trainer.save_freq=1"
    run = toy.train(short, "trainer.total_training_steps=1 published.score=0.5 published.label=a")
    other = "published.score=0.6 published.label=b"
    toy.train(short, "trainer.total_training_steps=1", other, folder=run.folder)
    assert "already finished" in capfd.readouterr().err

    toy.train(short, other, folder=run.folder)
    resumed = Run.read(run.folder, "run")
    assert resumed.settings["published.score"] == 0.6 and not resumed.history.resumes
