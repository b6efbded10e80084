"""Tiny random models, a tokenizer and prompts, all made on the spot."""

import copy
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
_HYBRID = _DECODER | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_EXPERTS |= {"shared_expert_intermediate_size": 32}
_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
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
    "qwen3_5_text": _HYBRID | {"rope_parameters": _AXES | {"mrope_section": [2, 1, 1]}},
    "qwen3_5_moe_text": _HYBRID | _EXPERTS,
    "qwen3_next": _HYBRID | _EXPERTS,
    "gpt_oss": _DECODER
    | _WINDOWS
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
    "gemma3_text": _DECODER | _WINDOWS | {"query_pre_attn_scalar": 7},
    "phi": _DECODER,  # its head has a bias
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 512, "resid_pdrop": 0.5},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
}
PLAIN_ONLY = ("mamba", "bloom")
RECENT = ("qwen3_5", "qwen3_next", "gpt_oss", "gemma3")

_TOWER = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"num_position_embeddings": 4}
_VIT = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
WRAPPERS = {  # the language model's config, and the tower's
    "qwen3_5": (FAMILIES["qwen3_5_text"] | {"tie_word_embeddings": True}, _QWEN_TOWER),
    "qwen3_5_moe": (FAMILIES["qwen3_5_moe_text"], _QWEN_TOWER),
    "gemma3": (FAMILIES["gemma3_text"], _VIT),
    "qwen3_vl": (
        _DECODER | {"rope_parameters": _AXES | {"mrope_section": [6, 5, 5]}},
        _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    ),
    "mistral3": (_DECODER | {"model_type": "mistral"}, _VIT | {"model_type": "pixtral"}),
}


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
    if family in WRAPPERS:
        text, tower = copy.deepcopy(WRAPPERS[family])
        fields = {"text_config": options | text | changes, "vision_config": tower}
        fields |= {"tie_word_embeddings": text.get("tie_word_embeddings", family == "gemma3")}
        fields |= {"initializer_range": 0.2} | (
            {"mm_tokens_per_image": 4} if family == "gemma3" else {}
        )
        auto_class = transformers.AutoModelForImageTextToText
    else:
        fields = options | copy.deepcopy(FAMILIES[family]) | changes
    config = transformers.AutoConfig.for_model(family, **fields)
    torch.manual_seed(seed)
    made = auto_class.from_config(config, attn_implementation="eager").eval()
    for name, parameter in made.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.2)
        if name.endswith("A_log"):  # a long memory: as it comes, a layer forgets within a token
            torch.nn.init.uniform_(parameter, -5, -3)
        if name.endswith("sinks"):
            torch.nn.init.uniform_(parameter, 1, 4)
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
