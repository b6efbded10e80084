"""Conversations for SFT, and its loss computed by transformers alone."""

import harness
import pytest
import tiny
import torch
from replay import load
from transformers import AutoModelForCausalLM

IGNORED = -100  # the label that transformers leaves out of the loss
CONVERSATIONS = [
    ["1+1", "2"],
    ["hi", "hello there", "and?", "no more"],
    ["a", "b", "c", "d", "e", "f g"],
    ["what is it?", "x", "thanks"],
]


def messages(turns):
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(turns)]


def sft(toy):
    """Return the overrides that fine-tune and validate on `CONVERSATIONS`."""
    rows = [{"chat": messages(turns)} for turns in CONVERSATIONS]
    path = tiny.write_rows(toy.root / "conversations.jsonl", rows)
    return f"data.messages_key=chat data.train_files={path} data.val_files={path}"


def plain_loss(model):
    """Return the mean loss over the assistant's tokens, with the chat template written out."""
    tokenizer = tiny.tokenizer()
    loss_sum, token_count = 0, 0
    for turns in CONVERSATIONS:
        ids, labels = [tiny.BOS], [IGNORED]
        for message in messages(turns):
            opening = tokenizer.encode(message["role"][0] + ":", add_special_tokens=False)
            content = [*tokenizer.encode(message["content"], add_special_tokens=False), tiny.END]
            ids += opening + content
            labels += [IGNORED] * len(opening)
            labels += content if message["role"] == "assistant" else [IGNORED] * len(content)
        count = len(labels) - labels.count(IGNORED)
        loss_sum += count * model(torch.tensor([ids]), labels=torch.tensor([labels])).loss
        token_count += count
    return loss_sum / token_count


def assert_is_plain_sft(toy, run):
    model = load(AutoModelForCausalLM, toy.model)
    loss = plain_loss(model)
    loss.backward()
    expected = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    assert len(run.gradients()) == 2
    assert harness.relative_error(run.gradients()[0], expected) < 1e-5
    before, after = run.series("val/loss")
    assert [before, run.series("train/loss")[0]] == pytest.approx([loss.item()] * 2, rel=1e-5)
    trained = plain_loss(load(AutoModelForCausalLM, run.folder / "hf")).item()
    assert after == pytest.approx(trained, rel=1e-5) and after < before
