"""Runs the model's processor on a record's text and files."""

import functools
from pathlib import Path
from typing import Any

import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from picoverl.errors import ConfigError, did_you_mean, first_line
from picoverl.extensions.media import decoders, store
from picoverl.extensions.media.store import Item, Record
from picoverl.prompts.rows import MEDIA_KINDS, media_folder

CACHE_BYTES = 2**29  # of processed media, so that a step's passes seldom read a file twice
_cache: dict[int, dict[str, Any]] = {}  # by record number, oldest first


@functools.cache
def processor_at(path: str) -> Any:
    try:
        return AutoProcessor.from_pretrained(path)
    except (OSError, ValueError, ImportError) as error:
        fix = "Add its files."
        if "torchvision" in str(error).lower():
            fix = "Run `pip install torchvision`."
        raise ConfigError(
            f"model.path: the data has media, and the processor of {path} cannot be loaded "
            f"({first_line(error)}). {fix}"
        ) from None


def check_options(processor: Any, options: dict[str, Any]) -> None:
    """Refuse an entry of data.mm_processor_kwargs that the processor would ignore."""
    groups = processor.valid_processor_kwargs.__annotations__  # such as images_kwargs
    declared = list(groups.values())
    for part in ("image_processor", "video_processor", "feature_extractor"):
        declared.append(getattr(getattr(processor, part, None), "valid_kwargs", None))
    known = {*groups, "common_kwargs"}
    for arguments in declared:  # some are absent, or are a plain option and no group
        known.update(getattr(arguments, "__annotations__", ()))
    for name in options:
        if name not in known:
            hint = did_you_mean(name, known) or " Drop it."
            raise ConfigError(f"data.mm_processor_kwargs.{name}: the processor ignores it.{hint}")


def decode(record: Record) -> dict[str, list[Any]]:
    """Return the record's decoded media by kind. Raise ValueError for a file that is unusable."""
    media: dict[str, list[Any]] = {}
    for kind in MEDIA_KINDS:
        for number, item in enumerate(record.get(kind, ()), start=1):
            try:
                media.setdefault(kind, []).append(_decode_item(kind, item, record["processor"]))
            except Exception as error:  # each decoder raises different types
                name = f"{kind} {number}"
                file = Path(item["files"][0])
                if file.parent != media_folder():  # the user would not recognise a name in there
                    name += f" ({file})"
                raise ValueError(f"its {name} cannot be used: {first_line(error)}") from None
    return media


def _decode_item(kind: str, item: Item, processor_path: str) -> Any:
    """Return an image, audio samples, or a video's frames with their metadata."""
    if kind == "image":
        return decoders.image(item["files"][0])
    if kind == "audio":
        sampling_rate = processor_at(processor_path).feature_extractor.sampling_rate
        return decoders.audio(item["files"][0], sampling_rate)
    frames, rate = decoders.video(item)
    metadata = {
        "total_num_frames": len(frames),
        "fps": rate,
        "duration": len(frames) / rate,
        "frames_indices": list(range(len(frames))),
    }
    return frames, metadata


def process(record: Record) -> dict[str, Any]:
    """Return the model's arguments for the record's prompt: its ids, pixels and so on."""
    media = decode(record)
    processor = processor_at(record["processor"])
    arguments = {"add_special_tokens": False, **record["options"]}
    if "image" in media:
        arguments["images"] = [media["image"]]
    if "audio" in media:
        arguments["audio"] = media["audio"]
        arguments["sampling_rate"] = processor.feature_extractor.sampling_rate
    if "video" in media:
        arguments["videos"] = [frames for frames, _ in media["video"]]
        arguments["video_metadata"] = [VideoMetadata(**fields) for _, fields in media["video"]]
        arguments["do_sample_frames"] = False
    return dict(processor(text=[record["text"]], **arguments, return_tensors="pt"))


@torch.inference_mode(False)  # the update's backward pass reuses tensors made for the engine
def model_arguments(number: int) -> dict[str, Any]:
    """Return `process` of the record with this number, from a cache if possible."""
    if number in _cache:
        return _cache[number]
    record = store.read(number)
    arguments = process(record)
    if arguments["input_ids"][0].tolist() != record["ids"]:
        raise RuntimeError("A file of a prompt's media has changed since the run began.")
    _cache[number] = arguments
    while sum(map(_size_in_bytes, _cache.values())) > CACHE_BYTES:
        del _cache[next(iter(_cache))]
    return arguments


def _size_in_bytes(arguments: dict[str, Any]) -> int:
    return sum(value.nbytes for value in arguments.values() if torch.is_tensor(value))
