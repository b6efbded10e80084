"""The cost follows the job. It is counted in tokens and bytes, never in seconds."""

import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import config
from picoverl.errors import ConfigError
from picoverl.forward import attention
from picoverl.forward.packing import Segment
from picoverl.prompts import tokens


def load(toy, file, *changes):
    one_row = "data.train_batch_size=1 actor.ppo_mini_batch_size=1 data.max_prompt_length=400"
    prompts = toy.prepare(one_row, f"data.train_files={file}", *changes).prompts
    return prompts.take(range(len(prompts)))


def test_a_huge_row_is_never_tokenised_whole(toy, tmp_path, monkeypatch):
    sizes, encode = [], tokens.encode
    monkeypatch.setattr(
        tokens, "encode", lambda texts, t: sizes.append(sum(map(len, texts))) or encode(texts, t)
    )
    rows = [tiny.row("short"), tiny.row("first" + "x" * 7_600_000 + "last")]
    file = tiny.write_rows(tmp_path / "a.jsonl", rows)
    assert len(load(toy, file, "data.filter_overlong_prompts=true")) == 1
    assert 0 < sum(sizes) < 200_000
    cut = load(toy, file, "data.truncation=middle data.max_prompt_length=18")[1]
    assert tiny.tokenizer().decode(cut.ids) == "<s>u:firstxxxlast<end>a:"
    with pytest.raises(ConfigError, match="row 2: the prompt has 32768 tokens or more"):
        load(toy, file)

    sizes.clear()
    load(toy, tiny.write_rows(file, [tiny.row("y" * 4000)] * 150), "data.truncation=left")
    assert max(sizes) < 300_000 < sum(sizes)


@given(st.lists(st.sampled_from(["a", "b", "<end>", "<end>" * 9]), max_size=60), st.integers(3, 9))
def test_the_ends_of_a_text_are_those_of_its_tokens(pieces, limit):
    text, words = "".join(pieces) + "a", tiny.tokenizer()
    (whole,) = tokens.encode([text], words)
    expected = whole if len(whole) < 2 * limit else whole[:limit] + whole[-limit:]
    assert tokens.encode_ends(text, words, limit) == expected


OPTIONS = [{}, {"window": 5}, {"softcap": 1.0}, {"window": 700, "softcap": 2.0}]


def attend(segments, options, device="cpu"):
    length = sum(segment.length for segment in segments)
    inputs = [torch.randn(1, h, length, 8, device=device, requires_grad=True) for h in (2, 1, 1)]
    layout = attention.PackedLayout(segments)
    return inputs, layout.attend(None, *inputs, attention.AttentionOptions(**options))


@pytest.mark.parametrize("options", OPTIONS)
def test_attention_keeps_memory_in_proportion_to_the_length(options):
    def kept(length):
        storages = {}

        def keep(tensor):
            return storages.setdefault(tensor.untyped_storage(), tensor) is None or tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            attend([Segment(20), Segment(length, 0), Segment(length - 7, 0)], options)
        return sum(storage.nbytes() for storage in storages)

    assert kept(4000) < 4.5 * kept(1000)


@pytest.mark.device
@pytest.mark.parametrize("options", OPTIONS)
def test_attention_in_blocks_is_attention(options):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (q, k, v), output = attend([Segment(601), Segment(1030, 0)], options, device)
    scores = q @ k.mT / 8**0.5
    if cap := options.get("softcap"):
        scores = torch.tanh(scores / cap) * cap
    distance = torch.arange(1631, device=device)[:, None] - torch.arange(1631, device=device)
    is_hidden = (distance < 0) | (distance >= options.get("window", 9999))
    plain = (scores.masked_fill(is_hidden, -torch.inf).softmax(-1) @ v).transpose(1, 2)
    torch.testing.assert_close(output, plain)
    gradients = (torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (output, plain))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "entries",
    [
        ["a: " + "x" * 1000, "b: " + "${.a}" * 999, *(f"k{n}: ${{.b}}" for n in range(500))],
        ["a: " + "x" * 200_000, *(f"k{n}: ${{.a}}" for n in range(500))],
        ["a: &a " + "x" * 200_000, *(f"k{n}: *a" for n in range(500))],
        ["a: &a " + "x" * 200_000, *(f"k{n}: {{*a : 1}}" for n in range(500))],
        ["a: {? " + "x" * 200_000 + " : 1}", *(f"k{n}: ${{.a}}" for n in range(500))],
    ],
    ids=range(5),
)
def test_a_small_config_cannot_fill_memory(tmp_path, entries):
    head = "defaults: [ppo_trainer, _self_]\ndata:\n  apply_chat_template_kwargs:\n"
    (tmp_path / "own.yaml").write_text(head + "".join(f"    {each}\n" for each in entries))
    with pytest.raises(ConfigError, match="characters. Use fewer"):
        config.from_command_line([f"--config-path={tmp_path}", "--config-name=own"])
