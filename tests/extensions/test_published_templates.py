"""SFT under the chat templates that models publish equals a plain computation, or is refused."""

import json
import re
from typing import NamedTuple

import conversations
import harness
import published
import pytest
import tiny
import torch

from picoverl.errors import ConfigError

NUMBER = {"type": "integer", "description": "A number."}
PARAMETERS = {"type": "object", "properties": {"a": NUMBER, "b": NUMBER}, "required": ["a", "b"]}
FUNCTION = {"name": "add", "description": "Add two numbers.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
ARGUMENTS = {"a": 19, "b": 23}
SPECIAL = r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?think>|<end_of_turn>"


class Family(NamedTuple):
    """What a family's own documentation says to do, which picoverl must find out by itself."""

    stops: tuple[str, ...]
    reasoning: str | None = "reasoning_content"  # None: the template has no place for it
    has_tools: bool = True
    empty: str | None = ""  # the content of a message that only calls


FAMILIES = {
    "gptoss": Family(("<|return|>", "<|call|>"), "thinking"),
    "qwen3": Family(("<|im_end|>",)),
    "qwen3_5_think": Family(("<|im_end|>",)),
    "glm4moe": Family(("<|user|>", "<|observation|>")),
    "glm5_3": Family(("<|user|>", "<|observation|>")),
    "gemma4_v5": Family(("<turn|>", "<|tool_response>")),
    "deepseekv4_1_flash": Family(("<｜end▁of▁sentence｜>",)),
    "mistral_medium_3_5": Family(("</s>",)),
    "nemotron_3_nano": Family(("<|im_end|>",)),
    "lfm2_2_5": Family(("<|im_end|>",), "thinking"),
    "inkling": Family(("<|content_model_end_sampling|>",), empty=None),
    "muse_glimmer": Family(("<|eot|>",)),
    "qwen2_5": Family(("<|im_end|>",), None),
    "qwen3_coder": Family(("<|im_end|>",), None),
    "llama3_1": Family(("<|eot_id|>",), None),
    "phi3_5": Family(("<|end|>",), None, has_tools=False),
    "gemma3": Family(("<end_of_turn>",), None, has_tools=False),
}


def conversation(reasoning, has_tools, arguments, empty):
    """Return two exchanges, with the reasoning in the field of that name."""

    def assistant(content, thought, **more):
        thoughts = {reasoning: thought} if reasoning else {}
        return {"role": "assistant", "content": content, **thoughts, **more}

    function = {"name": "add", "arguments": arguments}
    call = {"id": "abcde1234", "type": "function", "function": function}
    chat = [{"role": "user", "content": "What is 19 and 23?"}]
    if has_tools:
        chat.append(assistant(empty, "I will add them.", tool_calls=[call]))
        chat.append({"role": "tool", "tool_call_id": "abcde1234", "content": "42"})
    chat.append(assistant("42", "That is the sum."))
    chat.append({"role": "user", "content": "Is it even?"})
    chat.append(assistant("Yes.", "It ends in 2."))
    return chat


def save_model(folder, name, stops):
    template = published.template(name)
    tokenizer = conversations.byte_tokenizer("")
    special = sorted(set(re.findall(SPECIAL, template)))
    tokenizer.add_special_tokens(
        {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": special}
    )
    tokenizer.chat_template = template
    model = tiny.model(vocab_size=len(tokenizer), max_position_embeddings=4096)
    tiny.save(folder, model, tokenizer)
    # As in a base model, the ends of turns are no stop tokens. GLM's are roles, and always are.
    listed = ["</s>", *stops] if name.startswith("glm") else ["</s>"]
    stop_ids = tokenizer.convert_tokens_to_ids(listed)
    harness.write_json(folder / "generation_config.json", {"eos_token_id": stop_ids})
    return model, tokenizer


def plain_loss(model, tokenizer, chat, family):
    """Score each of the assistant's turns alone, after the prompt that a server would give it."""
    options = {"tokenize": False, "tools": TOOLS if family.has_tools else None}
    losses = []
    for index, message in enumerate(chat):
        if message["role"] != "assistant":
            continue
        prompt = tokenizer.apply_chat_template(chat[:index], add_generation_prompt=True, **options)
        whole = tokenizer.apply_chat_template(chat[: index + 1], **options)
        if "<|channel|>" in whole:  # gpt-oss rewrites the history once there is a final answer
            turn = "".join(whole.rpartition("<|channel|>analysis")[1:])
        else:
            assert whole.startswith(prompt)
            turn = whole.removeprefix(prompt).rstrip()
        if "<|observation|>" in family.stops:
            turn += "<|observation|>" if "tool_calls" in message else "<|user|>"
        turn = re.match(f".*?({'|'.join(map(re.escape, family.stops))})", turn, re.DOTALL)[0]
        assert message.get(family.reasoning, "") in turn and (message["content"] or "") in turn

        prompt_ids, turn_ids = tokenizer([prompt, turn], add_special_tokens=False)["input_ids"]
        logits = model(torch.tensor([prompt_ids + turn_ids])).logits[0, len(prompt_ids) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(turn_ids), reduction="none"
        ).tolist()
    return sum(losses) / len(losses)


def job(folder, reasoning, has_tools):
    """Return the overrides for SFT on the conversation, in the form that OpenAI's API stores."""
    row = {"messages": conversation(reasoning, has_tools, json.dumps(ARGUMENTS), None)}
    if has_tools:
        row["tools"] = json.dumps(TOOLS)
    return f"""model.path={folder} data.train_files={tiny.write_rows(folder / "rows.jsonl", [row])}
        data.messages_key=messages data.train_batch_size=1 actor.ppo_mini_batch_size=1
        data.max_prompt_length=4000 trainer.total_training_steps=1"""


@pytest.mark.parametrize("name", harness.cases(FAMILIES, quick=["gptoss"]))
def test_the_loss_is_that_of_each_turn_as_it_would_be_sampled(toy, tmp_path, name):
    family = FAMILIES[name]
    model, tokenizer = save_model(tmp_path, name, family.stops)
    if not family.reasoning:
        with pytest.raises(ConfigError, match="row 1: .*leaves out the reasoning of message 2"):
            toy.prepare(job(tmp_path, "reasoning", has_tools=False))
    if not family.has_tools:
        with pytest.raises(ConfigError, match="row 1: the chat template (leaves out call|fails)"):
            toy.prepare(job(tmp_path, None, has_tools=True))

    run = toy.train(job(tmp_path, family.reasoning and "reasoning", family.has_tools))
    chat = conversation(family.reasoning, family.has_tools, ARGUMENTS, family.empty)
    expected = plain_loss(model, tokenizer, chat, family)
    assert run.series("train/loss") == [pytest.approx(expected, abs=3e-5)]
    assert len(run.gradients()) == 1
    exported = json.loads((run.folder / "hf" / "generation_config.json").read_text())
    stop_ids = torch.tensor(exported["eos_token_id"]).reshape(-1).tolist()
    assert set(tokenizer.convert_ids_to_tokens(stop_ids)) == {"</s>", *family.stops}


@pytest.mark.slow
def test_a_row_of_several_sequences_trains_alike_on_two_ranks_with_lora_and_resumes(toy, tmp_path):
    family = FAMILIES["qwen3"]
    model, tokenizer = save_model(tmp_path, "qwen3", family.stops)
    sft = job(tmp_path, "reasoning", has_tools=True)
    sft += f" model.lora_rank=2 trainer.total_training_steps=3 data.val_files={tmp_path}/rows.jsonl"
    two_ranks = toy.launch(2, {"sft": sft})["sft"]
    chat = conversation(family.reasoning, True, ARGUMENTS, "")
    expected = plain_loss(model, tokenizer, chat, family)
    assert two_ranks.series("val/loss")[0] == pytest.approx(expected, abs=3e-5)

    first = toy.train(sft, "trainer.save_freq=1 trainer.total_training_steps=1")
    resumed = toy.train(sft, "trainer.save_freq=1", folder=first.folder)
    assert resumed.series("train/loss") == pytest.approx(two_ranks.series("train/loss"), abs=3e-5)
    assert resumed.series("train/loss")[2] < expected - 1e-3


def test_deepseek_r1_is_taught_the_reasoning_that_its_template_cuts(toy, tmp_path):
    _, tokenizer = save_model(tmp_path, "deepseek_r1_distill", ())
    with pytest.raises(ConfigError, match="row 1: .*leaves out the tool add"):
        toy.prepare(job(tmp_path, None, has_tools=True))
    prompts = toy.prepare(job(tmp_path, "reasoning", has_tools=False)).prompts
    (row,) = prompts.take([0])
    ids, mask = prompts.cache.renderer.encode(row.messages, {})[0]
    start = mask.index(True)
    assert tokenizer.decode(ids[:start]).endswith("23?<｜Assistant｜><think>\n")
    assert tokenizer.decode(ids[start:]) == "That is the sum.\n</think>\n\n42<｜end▁of▁sentence｜>"
