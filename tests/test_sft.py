"""Supervised fine-tuning, against transformers' own loss."""

import conversations
import harness
import pytest
import tiny
import torch
from replay import load
from transformers import AutoModelForCausalLM

from picoverl.errors import ConfigError
from picoverl.extensions.sft import encoding

TALKS = [
    ["1+1", "2"],
    ["hi", "hello there", "and?", "no more"],
    ["a", "b", "c", "d", "e", "f g"],
    ["what is it?", "x", "thanks"],
]


def messages(talk):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(talk)]


def sft(toy):
    rows = tiny.write_rows(toy.root / "talks.jsonl", [{"chat": messages(x)} for x in TALKS])
    return f"data.messages_key=chat data.train_files={rows} data.val_files={rows}"


def plain_loss(model):
    """Over all the assistant's tokens, with the template written out by hand."""
    words, total, count = tiny.tokenizer(), 0, 0
    for talk in TALKS:
        ids, labels = [tiny.BOS], [-100]
        for index, text in enumerate(talk):
            opening = words("ua"[index % 2] + ":", add_special_tokens=False)["input_ids"]
            said = [*words(text, add_special_tokens=False)["input_ids"], tiny.END]
            ids += opening + said
            labels += [-100] * len(opening) + (said if index % 2 else [-100] * len(said))
        tokens = sum(each != -100 for each in labels)
        total += tokens * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        count += tokens
    return total / count


def assert_is_plain_sft(toy, run):
    model = load(AutoModelForCausalLM, toy.model)
    (loss := plain_loss(model)).backward()
    expected = {f"model.{name}": each.grad for name, each in model.named_parameters()}
    assert len(run.gradients()) == 2
    assert harness.relative_error(run.gradients()[0], expected) < 1e-5
    before, after = run.series("val/loss")
    assert [before, run.series("train/loss")[0]] == pytest.approx([loss.item()] * 2, rel=1e-5)
    trained = plain_loss(load(AutoModelForCausalLM, run.folder / "hf")).item()
    assert after == pytest.approx(trained, rel=1e-5) and after < before


def test_loss_and_gradient_are_those_of_transformers_and_rl_goes_on_from_there(toy):
    run = toy.train(sft(toy), "actor.ppo_max_token_len_per_gpu=30 algorithm.adv_estimator=gae")
    assert_is_plain_sft(toy, run)
    assert not run.gradients("critic") and not run.series("timing_s/gen")
    assert len(toy.train(f"model.path={run.folder}/hf").gradients()) == 2


@pytest.mark.parametrize("template", ["CHATML", "LLAMA3", "QWEN3"])
def test_what_counts_as_the_assistants(template):
    words = conversations.byte_tokenizer(getattr(conversations, template))
    talk = messages(["same", "same", "é?", "<think>hm</think>oui, ça"])
    ids, is_said = encoding.encode(talk, words, {}, [words.eos_token_id])
    assert words.decode(ids) == words.apply_chat_template(talk, tokenize=False)
    said = words.decode([each for each, counts in zip(ids, is_said, strict=True) if counts])
    assert said == f"same{words.eos_token}<think>hm</think>oui, ça{words.eos_token}"


def test_bad_rows_and_settings_are_refused(toy, tmp_path):
    rows = [{"chat": messages(x)} for x in [*TALKS, ["alone"]]]
    with pytest.raises(ConfigError, match="row 5.*assistant"):
        toy.prepare(sft(toy), f"data.train_files={tiny.write_rows(tmp_path / 'x.jsonl', rows)}")
    with pytest.raises(ConfigError, match="row 1.*talk"):
        toy.prepare(sft(toy), "data.messages_key=talk")
    with pytest.raises(ConfigError, match="SFT.*trainer.v1.trainer_mode"):
        toy.prepare(sft(toy), "trainer.v1.trainer_mode=colocate_async")
