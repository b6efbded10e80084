"""A record's text and files, through the model's own processor."""

import functools
from typing import Any

import torch
from transformers import AutoProcessor
from transformers.video_utils import VideoMetadata

from picoverl.errors import ConfigError, first_line
from picoverl.extensions.media import decoders
from picoverl.extensions.media import store

KEPT_BYTES = 2**29  # of processed media, so that a step's passes seldom read a file twice
_kept: dict[int, dict[str, Any]] = {}  # the oldest first


@functools.cache
def processor_at(path: str) -> Any:
    try:
        return AutoProcessor.from_pretrained(path)
    except (OSError, ValueError, ImportError) as error:
        fix = "Run `pip install torchvision`." if "orchvision" in str(error) else "Add its files."
        raise ConfigError(
            f"model.path: the data has media, and the processor of {path} cannot be loaded "
            f"({first_line(error)}). {fix}"
        ) from None


def decoded(record: dict[str, Any]) -> dict[str, list[Any]]:
    """By kind. A video comes with its metadata. Raises ValueError for a file that is no good."""
    found: dict[str, list[Any]] = {}
    for kind in store.KINDS:
        for number, item in enumerate(record.get(kind, ()), start=1):
            try:
                found.setdefault(kind, []).append(_decoded(kind, item, record["processor"]))
            except Exception as error:  # each decoder has kinds of its own
                is_named = not item["files"][0].startswith(str(store.folder()))
                name = f"{kind} {number}" + f" ({item['files'][0]})" * is_named
                raise ValueError(f"its {name} cannot be used: {first_line(error)}") from None
    return found


def _decoded(kind: str, item: dict[str, Any], path: str) -> Any:
    if kind == "image":
        return decoders.image(item)
    if kind == "audio":
        return decoders.audio(item, processor_at(path).feature_extractor.sampling_rate)
    frames, rate = decoders.video(item)
    about = {"total_num_frames": len(frames), "fps": rate, "duration": len(frames) / rate}
    return frames, about | {"frames_indices": list(range(len(frames)))}


def processed(record: dict[str, Any]) -> dict[str, Any]:
    """The model's arguments for the whole prompt."""
    media, given = decoded(record), {"add_special_tokens": False, **record["options"]}
    processor = processor_at(record["processor"])
    if "image" in media:
        given["images"] = [media["image"]]
    if "audio" in media:
        given |= {
            "audio": media["audio"],
            "sampling_rate": processor.feature_extractor.sampling_rate,
        }
    if "video" in media:
        given |= {"videos": [frames for frames, _ in media["video"]], "do_sample_frames": False}
        given["video_metadata"] = [VideoMetadata(**about) for _, about in media["video"]]
    return dict(processor(text=[record["text"]], **given, return_tensors="pt"))


@torch.inference_mode(False)  # the update uses what the engine has asked for
def model_arguments(number: int) -> dict[str, Any]:
    if number not in _kept:
        record = store.record(number)
        _kept[number] = processed(record)
        if _kept[number]["input_ids"][0].tolist() != record["ids"]:
            raise RuntimeError("A file of a prompt's media has changed since the run began.")
    arguments = _kept[number]
    while (
        sum(x.nbytes for each in _kept.values() for x in each.values() if torch.is_tensor(x))
        > KEPT_BYTES
    ):
        del _kept[next(iter(_kept))]
    return arguments
