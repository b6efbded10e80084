"""Teachers, against the plain replay."""

import pytest
import tiny
import torch
from replay import AutoModelForCausalLM, assert_replays, load, policy_outputs

from picoverl.errors import ConfigError

pytestmark = pytest.mark.device
LOSS = "distillation.distillation_loss"
TOP = f"{LOSS}.loss_mode=forward_kl_topk {LOSS}.topk=5"
ALONE = f"""{LOSS}.use_task_rewards=false reward.custom_reward_function.path=null
    algorithm.adv_estimator=gae rollout.n=1"""


@pytest.mark.parametrize(
    "changes",
    [
        f"{LOSS}.distillation_loss_coef=0.3",
        f"{ALONE} {LOSS}.loss_mode=k2 {LOSS}.loss_max_clamp=0.5",
        f"{TOP} {LOSS}.log_prob_min_clamp=-4 distillation.log_prob_max_token_len_per_gpu=1",
        f"{TOP} {LOSS}.loss_mode=reverse_kl_topk",
        f"{ALONE} {TOP} distillation.fsdp_config.param_offload=true",
        f"""{LOSS}.loss_mode=k1 {LOSS}.use_policy_gradient=true {LOSS}.clip_ratio=0.02
        {LOSS}.clip_ratio_high=0.05 actor.ppo_mini_batch_size=2""",
        f"{ALONE} {LOSS}.use_policy_gradient=true {LOSS}.policy_loss_mode=gpg actor.ppo_epochs=2",
    ],
)
def test_replay(toy, changes):
    run = toy.train(toy.teacher, changes)
    assert "critic/vf_loss" not in run.metrics[0]
    assert_replays(run)


def two_teachers(toy, column):
    """The second has a larger embedding table."""
    other = tiny.save(toy.root / "other-teacher", tiny.model("qwen3", seed=7, vocab_size=80))
    rows = [
        tiny.row(f"{i}+xy", str(i), "ab"[i % 2], extra_info={"to": "ab"[i % 2]}, to="ab"[i % 2])
        for i in range(8)
    ]
    return f"""{toy.teacher} distillation.teacher_models.teacher_model.key=a
        +distillation.teacher_models.other.model_path={other}
        +distillation.teacher_models.other.key=b distillation.teacher_key={column}
        data.train_files={tiny.write_rows(toy.root / "routed.jsonl", rows)}"""


@pytest.mark.slow
def test_each_teacher_gets_its_own_rows_on_two_ranks(toy):
    jobs = {
        "sampled": two_teachers(toy, "data_source"),
        "top": f"{two_teachers(toy, 'to')} {TOP} {toy.game} actor.ulysses_sequence_parallel_size=2",
        "idle": f"""{two_teachers(toy, "extra_info.to")} {TOP} {ALONE} data.train_batch_size=1
            actor.ppo_mini_batch_size=1""",
    }
    for run in toy.launch(2, jobs).values():
        assert_replays(run)


@pytest.mark.slow
def test_validation_gives_the_kl_to_the_teacher(toy):
    sampled = "rollout.val_kwargs.do_sample=true rollout.val_kwargs.temperature=1"
    changes = (
        f"{toy.teacher} {ALONE} {TOP} {sampled} data.val_files={toy.data} rollout.temperature=1"
    )
    run = toy.train(changes, f"{LOSS}.topk=64 actor.optim.lr=1e-2 trainer.total_training_steps=10")
    before, after = run.series("val-aux/toy/teacher_kl/mean@1")
    assert after < 0.75 * before
    path = run.config["distillation"]["teacher_models"]["teacher_model"]["model_path"]

    def log_probs(path):
        model = load(AutoModelForCausalLM, path)
        return torch.cat([policy_outputs(model, sample, 1)[0] for sample in run.rollouts(1)])

    kl = (log_probs(toy.model) - log_probs(path)).mean().item()
    assert run.series("distillation/kl")[0] == pytest.approx(kl, 1e-4)


@pytest.mark.parametrize("source", ["gsm8k", "unscored"])
def test_the_console_shows_scores_only_if_something_scores(toy, tmp_path, capsys, source):
    rows = tiny.write_rows(tmp_path / "r.jsonl", [tiny.row(f"{i}+", "1", source) for i in range(4)])
    files = f"data.train_files={rows} data.val_files={rows}"
    toy.train(toy.teacher, ALONE, files, "reward.custom_reward_function.path=null")
    out = capsys.readouterr().out.partition("\nMemory")[2]
    assert "KL to the teacher" in out
    assert ("  score  " in out, "Training score" in out) == (source == "gsm8k",) * 2
    assert (f"{source}: KL to the teacher" in out) == (source == "unscored")


def test_a_student_stops_where_its_teacher_does(toy, tmp_path, capsys):
    """The teacher always says <end>, which is not one of the student's stop tokens."""
    student, teacher = tiny.model("phi"), tiny.model("phi", seed=1)
    student.lm_head.bias.data[tiny.END], teacher.lm_head.bias.data[tiny.END] = 3, 9
    for name, model, eos in (("student", student, "</s>"), ("teacher", teacher, "<end>")):
        model.save_pretrained(tmp_path / name)
        tiny.tokenizer(eos=eos).save_pretrained(tmp_path / name)
    run = toy.train(
        f"""{toy.teacher} {ALONE} model.path={tmp_path}/student {LOSS}.loss_mode=reverse_kl_topk
        distillation.teacher_models.teacher_model.model_path={tmp_path}/teacher {LOSS}.topk=5
        actor.optim.lr=3e-2 trainer.total_training_steps=6"""
    )
    assert run.series("response_length/clip_ratio")[-1] == 0
    assert "responses also end at <end>" in capsys.readouterr().err
    assert tiny.END in load(AutoModelForCausalLM, run.folder / "hf").generation_config.eos_token_id


def test_refused_before_any_weights_load(toy, tmp_path):
    swapped = tiny.tokenizer(tokens=[*tiny.TOKENS[:-2], *tiny.TOKENS[:-3:-1]])
    more = tiny.tokenizer(tokens=[*tiny.TOKENS, "zz"])
    key = "distillation.teacher_models.teacher_model"
    for changes, words in (
        (f"{key}.model_path={tiny.save(tmp_path / 'a', None, swapped)}", "another vocabulary"),
        (f"{key}.model_path={tiny.save(tmp_path / 'b', None, more)}", "another vocabulary"),
        (f"{key}.model_pth=x", "model_pth: no such setting"),
        (f"distillation.teacher_models.second.model_path={toy.model}", "needs a key of its own"),
        (two_teachers(toy, "absent"), "routed.jsonl, row 1"),
        (f"{LOSS}.loss_mode=k1", "no gradient on average"),
        (f"{TOP} {LOSS}.topk=65", "exceeds the vocabulary"),
        ("distillation.teacher_models=null", "expected"),
    ):
        with pytest.raises(ConfigError, match=words):
            toy.prepare(toy.teacher, changes)
    with pytest.raises(ConfigError, match="needs distillation.teacher_models"):
        toy.prepare("distillation.enabled=true")
