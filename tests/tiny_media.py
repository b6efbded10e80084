"""Builds tiny random multimodal models and their data, and runs transformers on one sample."""

import json
import re
import wave
from pathlib import Path

import conversations
import numpy as np
import tiny
import torch
import transformers as hf
from PIL import Image
from transformers.video_utils import VideoMetadata

QWEN = "<|vision_start|><|image_pad|><|vision_end|>", "<|vision_start|><|video_pad|><|vision_end|>"
MARKERS = {  # what the template writes for an image and for a video, or for audio
    "idefics3": ["<image>"],
    "gemma3": ["<start_of_image>"],
    "qwen2_audio": ["<|audio_bos|><|AUDIO|><|audio_eos|>"],
    **dict.fromkeys(["qwen2_5_vl", "qwen3_vl", "qwen3_5"], QWEN),
}
OTHERS = {
    "idefics3": "<fake_token_around_image> <global-img> <end_of_utterance> "
    + " ".join(f"<row_{i}_col_{j}>" for i in (1, 2) for j in (1, 2)),
    "gemma3": "<image_soft_token> <end_of_image> <bos>",
}
# Like the first SmolVLM's template, this takes content only as a list of parts.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'video' %}LAST"
    "{% elif part.type %}FIRST{% endif %}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save(folder, family):
    markers = MARKERS[family]
    words = conversations.byte_tokenizer(
        TEMPLATE.replace("FIRST", markers[0]).replace("LAST", markers[-1])
    )
    special = re.findall("<[^>]+>", "".join(markers) + OTHERS.get(family, ""))
    words.add_special_tokens({"extra_special_tokens": [*words.extra_special_tokens, *special]})
    words.pad_token = words.eos_token
    text = tiny._DECODER | {"vocab_size": 288, "initializer_range": 0.2, "pad_token_id": None}
    text |= {"bos_token_id": None, "eos_token_id": words.eos_token_id, "head_dim": 8}
    processor, fields = globals()[f"_{family}"](words, text, words.convert_tokens_to_ids)
    processor.chat_template = words.chat_template
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(family, **fields, initializer_range=0.2)
    model = hf.AutoModelForMultimodalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if name.endswith(("A_log", "mm_input_projection_weight")):  # a long memory; not all zeros
            torch.nn.init.uniform_(parameter, *((-5, -3) if "A_log" in name else (-0.3, 0.3)))
    model.save_pretrained(folder), processor.save_pretrained(folder)
    return folder


_VIT = tiny._VIT | {"image_size": 16, "initializer_range": 0.2}


def _idefics3(words, text, id_of):
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(**sizes), words, image_seq_len=4)
    fields = {"text_config": text | {"model_type": "llama"}, "vision_config": _VIT}
    return processor, fields | {"image_token_id": id_of("<image>"), "pad_token_id": None}


def _gemma3(words, text, id_of):
    names = {"boi": "<start_of_image>", "eoi": "<end_of_image>", "image": "<image_soft_token>"}
    words._set_model_specific_special_tokens({f"{k}_token": x for k, x in names.items()})
    words.add_tokens(["\n" * count for count in (1, 2, 3, 4)])  # which vLLM looks up
    images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    fields = {"text_config": text | tiny._WINDOWS | {"sliding_window": 30}, "vision_config": _VIT}
    fields |= {f"{name}_token_index": id_of(token) for name, token in names.items()}
    processor = hf.Gemma3Processor(images, words, image_seq_length=4)
    return processor, fields | {"mm_tokens_per_image": 4}


def _qwen(id_of, text, tower):
    names = {"image": "image_pad", "video": "video_pad"}
    names |= {name: name for name in ("vision_start", "vision_end")}
    ids = {f"{name}_token_id": id_of(f"<|{token}|>") for name, token in names.items()}
    return ids | {"text_config": text, "vision_config": tower | {"initializer_range": 0.2}}


_SIZES = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}


def _qwen2_5_vl(words, text, id_of):
    parts = (hf.Qwen2VLImageProcessor(**_SIZES), words, hf.Qwen2VLVideoProcessor(**_SIZES))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    tower = tiny._TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "window_size": 16}
    tower |= {"fullatt_block_indexes": [1]}
    return hf.Qwen2_5_VLProcessor(*parts), _qwen(id_of, text | {"rope_parameters": rope}, tower)


def _qwen3_vl(words, text, id_of, deeper=(0,)):
    parts = (hf.Qwen2VLImageProcessor(**_SIZES), words, hf.Qwen3VLVideoProcessor(**_SIZES))
    text = text | {"rope_parameters": tiny._AXES | {"mrope_section": [2, 1, 1]}}
    tower = tiny._QWEN_TOWER | {"deepstack_visual_indexes": list(deeper)}
    return hf.Qwen3VLProcessor(*parts), _qwen(id_of, text, tower)


def _qwen3_5(words, text, id_of):
    return _qwen3_vl(words, text | tiny._HYBRID, id_of, deeper=())


def _qwen2_audio(words, text, id_of):
    processor = hf.Qwen2AudioProcessor(hf.WhisperFeatureExtractor(16), words)
    tower = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "num_mel_bins": 16}
    tower |= {"encoder_ffn_dim": 16, "initializer_range": 0.2}
    fields = {"text_config": text | {"model_type": "qwen2"}, "audio_config": tower}
    return processor, fields | {"audio_token_index": id_of("<|AUDIO|>")}


def image(seed, shape=(16, 24)):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(*shape, 3), dtype="uint8")
    )


def write_item(folder, kind, seed):
    """Write one item's files, and return its value for the row's column."""
    if kind == "video":
        return [write_item(folder, "image", 10 * seed + frame) for frame in range(4)]
    if kind == "image":
        image(seed).save(path := folder / f"{seed}.png")
        return str(path)
    with wave.open(str(path := folder / f"{seed}.wav"), "wb") as file:
        file.setparams((1, 2, 16000, 0, "NONE", ""))
        file.writeframes((9999 * np.sin(np.arange(5000) * (1 + seed) / 9)).astype("<i2").tobytes())
    return str(path)


def write_rows(folder, kind):
    """Write two rows with the same text, one with two items, and one with none."""
    texts = [f"Look closely: <{kind}> what?"] * 2 + [f"<{kind}> or <{kind}>?", "Look closely: no."]
    seeds = [[1], [2], [1, 3], []]
    rows = [
        tiny.row(text, **{f"{kind}s": [write_item(folder, kind, seed) for seed in row_seeds]})
        for text, row_seeds in zip(texts, seeds, strict=True)
    ]
    return tiny.write_rows(folder / f"{kind}.jsonl", rows)


def processor_inputs(processor, origin):
    """Return the model's inputs for a row of the data file, made by the processor alone."""
    file, _, number = origin.rpartition(", row ")
    row, given = json.loads(Path(file).read_text().splitlines()[int(number) - 1]), {}
    pieces = enumerate(re.split("<(image|video|audio)>", row["prompt"][0]["content"]))
    parts = [{"type": x} if i % 2 else {"type": "text", "text": x} for i, x in pieces]
    text = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True
    )
    if row.get("images"):
        given["images"] = [[Image.open(path) for path in row["images"]]]
    if row.get("videos"):
        given["videos"] = [np.stack([Image.open(x) for x in frames]) for frames in row["videos"]]
        about = [VideoMetadata(4, fps=2.0, frames_indices=[0, 1, 2, 3]) for _ in row["videos"]]
        given |= {"video_metadata": about, "do_sample_frames": False}
    if row.get("audios"):
        clips = (np.frombuffer(Path(x).read_bytes()[44:], "<i2") / 2**15 for x in row["audios"])
        given |= {"audio": list(clips), "sampling_rate": 16000}
    inputs = dict(processor(text=[text], **given, return_tensors="pt"))
    del inputs["attention_mask"]
    return inputs


def response_logits(model, inputs, response):
    """Return the logits. transformers counts placeholders, so only its embedding sees new ones."""
    prompt, inputs = inputs["input_ids"], dict(inputs)
    for name in {"input_ids", "token_type_ids", "mm_token_type_ids"} & inputs.keys():
        inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(response)))
    whole = torch.cat([prompt, torch.tensor([response])], 1)

    def shown(_, arguments):
        return (whole,) if arguments[0].shape == whole.shape else None

    with model.get_input_embeddings().register_forward_pre_hook(shown):
        return model(**inputs, use_cache=False).logits[0, prompt.shape[1] - 1 : -1]
