"""Supervised fine-tuning matches the loss of transformers."""

import itertools

import conversations
import pytest
import tiny
from plain_sft import CONVERSATIONS, assert_is_plain_sft, messages, sft

from picoverl.errors import ConfigError
from picoverl.extensions.sft import encoding


def test_loss_and_gradient_are_those_of_transformers_and_rl_goes_on_from_there(toy):
    run = toy.train(sft(toy), "actor.ppo_max_token_len_per_gpu=30 algorithm.adv_estimator=gae")
    assert_is_plain_sft(toy, run)
    assert not run.gradients("critic") and not run.series("timing_s/gen")
    assert len(toy.train(f"model.path={run.folder}/hf").gradients()) == 2


@pytest.mark.parametrize("template", ["CHATML", "LLAMA3", "QWEN3"])
def test_only_the_assistants_turns_and_their_end_tokens_are_trained_on(template):
    tokenizer = conversations.byte_tokenizer(getattr(conversations, template))
    chat = messages(["same", "same", "é?", "<think>hm</think>oui, ça"])
    ids, is_assistant = encoding.encode(chat, tokenizer, {}, [tokenizer.eos_token_id])
    assert tokenizer.decode(ids) == tokenizer.apply_chat_template(chat, tokenize=False)
    trained_on = tokenizer.decode(list(itertools.compress(ids, is_assistant)))
    assert trained_on == f"same{tokenizer.eos_token}<think>hm</think>oui, ça{tokenizer.eos_token}"


def test_bad_rows_and_settings_are_refused(toy, tmp_path):
    rows = [{"chat": messages(turns)} for turns in [*CONVERSATIONS, ["alone"]]]
    with pytest.raises(ConfigError, match="row 5.*assistant"):
        toy.prepare(sft(toy), f"data.train_files={tiny.write_rows(tmp_path / 'x.jsonl', rows)}")
    with pytest.raises(ConfigError, match="row 1.*talk"):
        toy.prepare(sft(toy), "data.messages_key=talk")
    with pytest.raises(ConfigError, match="SFT.*Drop actor.use_kl_loss"):
        toy.prepare(sft(toy), "actor.use_kl_loss=true")
    with pytest.raises(ConfigError, match="SFT.*trainer.v1.trainer_mode"):
        toy.prepare(sft(toy), "trainer.v1.trainer_mode=colocate_async")
