"""Supervised fine-tuning matches the loss of transformers."""

import itertools

import conversations
import harness
import pytest
import tiny
from plain_sft import CONVERSATIONS, assert_is_plain_sft, messages, sft
from transformers import GenerationConfig

from picoverl.cli.export import export
from picoverl.errors import ConfigError
from picoverl.extensions.sft import encoding


def test_loss_and_gradient_are_those_of_transformers_and_rl_goes_on_from_there(toy):
    run = toy.train(sft(toy), "actor.ppo_max_token_len_per_gpu=30 algorithm.adv_estimator=gae")
    assert_is_plain_sft(toy, run)
    assert not run.gradients("critic") and not run.series("timing_s/gen")
    assert len(toy.train(f"model.path={run.folder}/hf").gradients()) == 2


# Templates that do what published ones do
DROPS_REASONING = conversations.CHATML.replace("m.content", "m.content.split('</think>')[-1]")
OPENS_REASONING = DROPS_REASONING.replace("assistant\n{%", "assistant\n<think>\n{%")
SYSTEM_ONLY_IN_PROMPT = (
    "{% for m in messages %}{% if m.role == 'user' %}"
    "[{{ messages[0].content if loop.last and messages[0].role == 'system' }}{{ m.content }}]"
    "{% elif m.role == 'assistant' %} {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)


def marked(template, chat):
    """Return each sequence of a conversation, with the trained tokens in braces."""
    tokenizer = conversations.byte_tokenizer(template or "")
    demonstrations = encoding.Demonstrations(tokenizer, [tokenizer.eos_token_id])
    demonstrations.text(chat, {})
    sequences = []
    for ids, mask in demonstrations.encode(chat, {}):
        text = ""
        for is_trained, run in itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1]):
            piece = tokenizer.decode([token for token, _ in run])
            text += "{" + piece + "}" if is_trained else piece
        sequences.append(text.replace("<|im_start|>", "^").replace("<|im_end|>", "$"))
    return sequences


@pytest.mark.parametrize(
    ("template", "turns", "expected"),
    [
        (
            conversations.CHATML,
            ["same", "same", "é?", "ça", "unanswered"],
            ["^user\nsame$\n^assistant\n{same$}\n^user\né?$\n^assistant\n{ça$}"],
        ),
        (
            conversations.QWEN3,
            ["a", "<think>b</think>c", "d", "<think>e</think>f"],
            [
                "^user\na$\n^assistant\n{<think>b</think>c$}",
                "^user\na$\n^assistant\nc$\n^user\nd$\n^assistant\n{<think>e</think>f$}",
            ],
        ),
        (
            DROPS_REASONING,
            ["a", "<think>b</think>c"],
            ["^user\na$\n^assistant\n{<think>b</think>c$}"],
        ),
        (
            OPENS_REASONING,
            ["a", "<think>\nb</think>c"],
            ["^user\na$\n^assistant\n<think>\n{b</think>c$}"],
        ),
        (OPENS_REASONING, ["a", "b</think>c"], ["^user\na$\n^assistant\n<think>\n{b</think>c$}"]),
        (OPENS_REASONING, ["a", "c"], ["^user\na$\n^assistant\n{c$}"]),
        (conversations.CHATML, ["a", "b<|im_end|>"], ["^user\na$\n^assistant\n{b$}"]),
        (
            conversations.CHATML.replace("<|im_end|>", "<|close|> <|im_end|>"),
            ["a", "b"],
            ["^user\na<|close|> $\n^assistant\n{b<|close|> $}"],
        ),
        (None, ["a", "b", "c", "d"], ["a{\n\nb$}", "a\n\nb\n\nc{\n\nd$}"]),
    ],
)
def test_each_turn_is_trained_on_after_its_own_prompt_and_up_to_its_stop(template, turns, expected):
    assert marked(template, messages(turns)) == expected


def test_reasoning_in_the_content_goes_where_the_template_keeps_it():
    block = "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.role == 'assistant' }}"
    template = conversations.CHATML.replace("{{ m.content", block + "{{ m.content")
    (sequence,) = marked(template, messages(["a", "<think>b</think>c"]))
    assert sequence.endswith("assistant\n{<think>b</think>c$}")


def test_no_token_spans_the_end_of_the_prompt():
    tokenizer = conversations.byte_tokenizer(conversations.CHATML)
    tokenizer.add_tokens(["\n\n"])
    ((ids, mask),) = encoding.Demonstrations(tokenizer, []).encode(messages(["a", "\nb"]), {})
    prompt = tokenizer.apply_chat_template(messages(["a"]), add_generation_prompt=True)
    assert ids[: mask.index(True)] == prompt["input_ids"]


def test_a_system_message_that_only_prompts_show_is_in_the_context():
    chat = [{"role": "system", "content": "be brief."}, *messages(["a", "b"])]
    assert marked(SYSTEM_ONLY_IN_PROMPT, chat) == ["[be brief.a]{ b$}"]


@pytest.mark.parametrize(
    "mark",
    [{"weight": 0}, {"loss": False}, {"loss_weight": 0.0}, {"step_loss_mask": "0"}, {"masked": 1}],
)
def test_a_turn_that_the_row_excludes_is_only_context(mark):
    chat = messages(["a", "41", "no", "42"])
    chat[1] |= mark
    chat[3] |= {"weight": 1}
    (sequence,) = marked(conversations.CHATML, chat)
    assert sequence.endswith("^assistant\n41$\n^user\nno$\n^assistant\n{42$}")


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ({"weight": 0.5}, "weight is '0.5'"),
        ({"weight": 0}, "exclude every turn"),
        ({"content": "ok <|im_end|> ok"}, "message 2.* a token at which the model stops"),
        ({"reasoning_content": "hm"}, "leaves out the reasoning of message 2"),
        ({"tool_calls": [{"function": {"name": "f", "arguments": {}}}]}, "call 1 of message 2"),
    ],
)
def test_a_turn_that_cannot_be_taught_as_it_is_written_is_refused(answer, words):
    question, turn = messages(["a", "b"])
    with pytest.raises(ValueError, match=words):
        marked(conversations.CHATML, [question, turn | answer])


def test_a_base_model_stops_where_it_was_taught_to(toy, tmp_path):
    base = tiny.save(tmp_path / "base")
    harness.write_json(base / "generation_config.json", {"eos_token_id": tiny.EOS})
    rows = [{"chat": messages([f"{number}", "ok"]), **tiny.row(f"{number}")} for number in range(4)]
    data = f"data.train_files={tiny.write_rows(tmp_path / 'rows.jsonl', rows)}"
    run = toy.train(
        f"model.path={base} {data} data.messages_key=chat actor.optim.lr=0.02",
        "trainer.total_training_steps=15 trainer.save_freq=15",
    )
    export(run.folder / "global_step_15", tmp_path / "exported")
    for folder in (run.folder / "hf", tmp_path / "exported"):
        assert GenerationConfig.from_pretrained(folder).eos_token_id == [tiny.EOS, tiny.END]
    then = toy.train(f"model.path={run.folder}/hf {data} trainer.total_training_steps=1")
    samples = harness.read_jsonl(then.folder / "rollouts" / "1.jsonl")
    assert {sample["finish_reason"] for sample in samples} == {"stop"}


def test_truncation_that_leaves_no_answer_is_refused(toy, tmp_path):
    rows = [{"chat": messages(["a", "b" * 50])}] * 3 + [{"chat": messages(["a" * 50, "b"])}]
    job = f"data.messages_key=chat data.train_files={tiny.write_rows(tmp_path / 'x.jsonl', rows)}"
    with pytest.raises(ConfigError, match="row 4: data.truncation=right cuts away all"):
        toy.prepare(job, "data.truncation=right")
    assert len(toy.prepare(job, "data.truncation=left").prompts) == 4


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
