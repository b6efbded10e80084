"""Tiny random models, a tokenizer and prompts, all made on the spot."""

import json

import tokenizers
import torch
import transformers

PAD, BOS, EOS, END = 0, 1, 2, 3
TOKENS = ["<pad>", "<s>", "</s>", "<end>", "<unk>", "ab"]
TOKENS += list("abcdefghijklmnopqrstuvwxyz0123456789 \n.,:?+-#$/=()*_!'")
VOCAB_SIZE = 64  # four more than the tokenizer has
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}a:{{ opener }}{% endif %}"
)

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
}
# Each has what sets it apart turned up, so that ignoring it would show.
FAMILIES = {
    "llama": _DECODER | {"tie_word_embeddings": True},
    "qwen2": _DECODER,
    "qwen3": _DECODER,
    "mistral": _DECODER | {"sliding_window": 5},
    "gemma2": _DECODER
    | {
        "sliding_window": 4,
        "attn_logit_softcapping": 1.0,
        "final_logit_softcapping": 1.0,
        "query_pre_attn_scalar": 7,
    },
    "granite": _DECODER
    | {"logits_scaling": 8.0, "attention_multiplier": 0.3, "embedding_multiplier": 3.0},
    "cohere": _DECODER | {"logit_scale": 0.125},
    "qwen3_moe": _DECODER
    | {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "phi": _DECODER,  # its head has a bias
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 512, "resid_pdrop": 0.5},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
}
PLAIN_ONLY = ("mamba", "bloom")


def tokenizer(template=TEMPLATE, tokens=TOKENS, eos="</s>"):
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("a", "b")], unk_token="<unk>")
    )
    backend.decoder = tokenizers.decoders.Fuse()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    made = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=eos,
        pad_token="<pad>",
        unk_token="<unk>",
    )
    made.add_special_tokens({"extra_special_tokens": ["<end>", "</s>"]})
    made.chat_template = template
    return made


def model(family="llama", auto_class=transformers.AutoModelForCausalLM, seed=0, **changes):
    options = {"vocab_size": VOCAB_SIZE, "initializer_range": 0.2}
    options |= {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    config = transformers.AutoConfig.for_model(family, **options | FAMILIES[family] | changes)
    torch.manual_seed(seed)
    made = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
    return made


def save(folder, made=None, words=None):
    made = made or model()
    if made.can_generate():
        # Stop ids are to be taken from here, and nothing else is.
        made.generation_config.update(
            eos_token_id=[EOS, END], do_sample=True, top_k=2, repetition_penalty=3.0
        )
    made.save_pretrained(folder)
    (words or tokenizer()).save_pretrained(folder)
    return folder


def classifier(labels=1, seed=1):
    return model("llama", transformers.AutoModelForSequenceClassification, seed, num_labels=labels)


def row(prompt, truth="1", source="toy", **more):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {
        "prompt": messages,
        "data_source": source,
        "reward_model": {"ground_truth": truth},
    } | more


def write_rows(path, rows):
    path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def prompts(count=12):
    """Of many lengths. Every fourth gets equal rewards from tests/scorers.py."""
    return [row(f"{i}+" + "xyz" * (i % 5), "flat" if i % 4 == 3 else str(i)) for i in range(count)]
