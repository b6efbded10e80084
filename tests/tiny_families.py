"""Builds a tiny random model of any family, by shrinking the fields that its config has."""

import copy
import dataclasses

import tiny
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
LAYERS = 4  # enough for most patterns of layer types

# Each value, and the names that the families give to its field. Windows, chunks and the keys that
# an indexer picks are fewer than a sample's tokens, so that ignoring them would show.
_NAMES_BY_VALUE = [
    (tiny.VOCAB_SIZE, "vocab_size vocab_size_per_layer_input decoder_vocab_size"),
    (tiny.VOCAB_SIZE, "unpadded_vocab_size"),
    (128, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
    (LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks"),
    (LAYERS, "encoder_layers num_decoder_layers num_encoder_layers"),
    (32, "hidden_size n_embd d_model emb_dim embedding_size embedding_dim word_embed_proj_dim"),
    (32, "input_embedding_size output_embedding_size lru_width out_hidden_size"),
    (48, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dff dim_ff"),
    (48, "d_inner intermediate_size_mlp dense_intermediate_size feed_forward_size"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"),
    (4, "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads"),
    (4, "swa_num_attention_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads"),
    (8, "head_dim dim_head d_head kv_channels swa_head_dim"),
    (4, "rotary_dim"),
    (6, "sliding_window sliding_window_size window_size attention_window_size local_attention"),
    (6, "attention_chunk_size index_topk keep_window_size floor_scale"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group first_k_dense_replace"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (16, "expert_ffn_hidden_size moe_shared_expert_intermediate_size router_hidden_size"),
    (16, "shared_experts_intermediate_size"),
    # Latent and sparse attention
    (16, "kv_lora_rank q_lora_rank o_lora_rank index_head_dim"),
    (8, "qk_rope_head_dim qk_nope_head_dim v_head_dim"),
    (16, "index_n_heads"),
    # Recurrent layers
    (8, "linear_key_head_dim linear_value_head_dim linear_head_dim"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads"),
    (4, "state_size ssm_state_size mamba_d_state mamba_n_heads mamba_num_heads"),
    (16, "mamba_d_head mamba_head_dim"),
    (8, "chunk_size mamba_chunk_size"),
    (1, "n_groups"),
    # Others
    (8, "hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank"),
    (32, "hidden_size_global mm_embed_dim output_proj_dims mlp_dim output_channels"),
    (32, "vision_output_dim projector_input_dim projector_output_dim adapter_out_dim"),
    (32, "shape_embed_dim shape_vocab_size pronunciation_embed_dim"),
    (1, "depth"),
    (0.2, "initializer_range init_std"),
    (tiny.PAD, "pad_token_id"),
    (tiny.BOS, "bos_token_id decoder_start_token_id cls_token_id sep_token_id"),
    (tiny.EOS, "eos_token_id"),
    (True, "is_decoder"),
]
SMALL = {name: value for value, names in _NAMES_BY_VALUE for name in names.split()}

_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_GEMMA4 = _WINDOWS | {"global_head_dim": 16, "num_global_key_value_heads": 1}
_GEMMA4 |= {"attention_k_eq_v": True, "num_kv_shared_layers": 2, "final_logit_softcapping": 3.0}
_DRAFTER = _GEMMA4 | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
_DRAFTER |= {"num_kv_shared_layers": LAYERS, "enable_moe_block": False}
_COMPASS_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [1, 1, 2]}
_YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0}
_YARN |= {"original_max_position_embeddings": 16}
_ZAMBA = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_key_value_heads": 4}
_MUSIC = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}

# What the shrunken fields do not settle, by the model type of a config or a sub-config. A hybrid
# gets a layer of each kind. A sub-config of any class is shrunk if its model type is given here.
SPECIAL = {
    "bailing_hybrid": _HYBRID,
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _COMPASS_ROPE}},
    "dbrx": {"attn_config": {"rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "head_dim": 16,
        "o_groups": 2,
        "compress_rates": {"compressed_sparse_attention": 2, "heavily_compressed_attention": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "dots3_note_audio_encoder": {"downsample_hidden_size": 8, "adapter_input_size": 32},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": {}, "use_dsa": True},
    "dots3_note_vision_encoder": {"mlp_layer_types": ["dense"] * LAYERS, "adapter_in_dim": 32},
    "emu3": {"vocabulary_map": {"<image>": 63, "<|extra_200|>": 62}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1], "attn_resolutions": []},
    "falcon_h1": {"mamba_d_ssm": 64, "lm_head_multiplier": 0.5},
    "fuyu": {"text_config": {"model_type": "persimmon"}},
    "gemma3": {"vision_config": {"model_type": "siglip_vision_model"}},
    "gemma3_text": _WINDOWS,
    "gemma3n_text": _WINDOWS | {"num_kv_shared_layers": 2},
    "gemma4_assistant": {"text_config": _DRAFTER | {"model_type": "gemma4_text"}},
    "gemma4_text": _GEMMA4 | {"enable_moe_block": True},
    "gemma4_unified_assistant": {"text_config": _DRAFTER | {"model_type": "gemma4_unified_text"}},
    "gemma4_unified_text": _GEMMA4,
    "got_ocr2": {"text_config": {"model_type": "qwen2"}},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "inkling2_loop_text": {
        "loop_layer_index_start": 1,
        "loop_layer_index_end": 3,
        "n_layers_per_attn_res_block": 1,
    },
    "inkling_text": {"layer_types": ["hybrid_sliding", "hybrid"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": _HYBRID,
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention"] * 2,
        "head_dim": 16,
        "index_num_heads": 1,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "minicpm3": {"dim_model_base": 16},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", "minimax_m3_sparse"] * 2,
        "index_n_heads": 2,
        "index_block_size": 2,
        "index_topk_blocks": 3,
    },
    "ministral3": {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}},
    "moshi": {"audio_vocab_size": 2048},
    "moss_transcribe_diarize": {"text_config": {"model_type": "qwen3"}},
    "musicgen": _MUSIC,
    "musicgen_melody": _MUSIC,
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 6,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [8, 16]},
    "xlm": {"causal": True},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA,
    "zaya": {"num_experts_per_tok": 1},
}


def config_of(model_type, **changes):
    config_class = transformers.CONFIG_MAPPING[model_type]
    return config_class(**_small_fields(config_class) | changes)


def _small_fields(config_class):
    names = [field.name for field in dataclasses.fields(config_class)]
    fields = {name: SMALL[name] for name in names if name in SMALL}
    if "kv_lora_rank" in fields:  # latent attention has a key for each query head
        fields["num_key_value_heads"] = SMALL["num_attention_heads"]
    fields |= copy.deepcopy(SPECIAL.get(config_class.model_type, {}))
    for name, sub_class in config_class.sub_configs.items():
        given = fields.get(name, {})
        if "model_type" in given:
            sub_class = transformers.CONFIG_MAPPING[given["model_type"]]
        if sub_class is not transformers.AutoConfig:
            fields[name] = _small_fields(sub_class) | given
    return fields


def model(model_type, **changes):
    """Return the model as it would be published, which is with its towers if it has any."""
    config = config_of(model_type, **changes)
    auto_class = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        auto_class = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    assert size < 5e6, f"{model_type} has {size} parameters: add its sizes to SMALL or SPECIAL"

    torch.manual_seed(0)
    made = auto_class.from_config(config, attn_implementation="eager", dtype=torch.float32)
    for parameter in made.parameters():
        # A bias or a gate that is 0 could be lost unnoticed.
        parameter.data += 0.1 * torch.randn_like(parameter) * (parameter == 0)
    return made.eval()
