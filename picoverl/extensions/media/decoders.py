"""Files to pictures, frames and sound. An item is a dict from prompts/media_rows.py."""

import base64
import importlib
import io
from typing import Any

import numpy as np

MOST_PIXELS = 2**26  # in a picture or a frame
MOST_FRAMES = 768
MOST_SECONDS = 3600  # of sound
FRAMES_A_SECOND = 2.0  # that are taken from a video, as Qwen's models expect


def _library(name: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"reading it needs {package}. Run `pip install {package}`") from None


def as_shown(image: Any) -> Any:
    """Upright, in RGB, and with white behind what is transparent."""
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, over {MOST_PIXELS:,}")
    pillow = _library("PIL.Image", "pillow")
    image = _library("PIL.ImageOps", "pillow").exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which converting would cut off at white
        image = pillow.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def image(item: dict[str, Any]) -> Any:
    with _library("PIL.Image", "pillow").open(item["files"][0]) as opened:
        return as_shown(opened)


def video(item: dict[str, Any]) -> tuple[Any, float]:
    """[frames, height, width, 3], and the rate of those."""
    rate, most = item.get("fps", FRAMES_A_SECOND), item.get("max_frames", MOST_FRAMES)
    if item.get("is_frames"):
        if len(item["files"]) > MOST_FRAMES:
            raise ValueError(f"it has more than {MOST_FRAMES} frames")
        frames = [np.asarray(image({"files": [file]})) for file in item["files"]]
    else:
        with _library("av", "av").open(item["files"][0]) as file:
            times = [float(x.pts * x.time_base) for x in file.demux(video=0) if x.pts is not None]
            seconds = (max(times) - min(times)) * len(times) / max(1, len(times) - 1)
        count = item.get("nframes") or max(item.get("min_frames", 2), round(seconds * rate))
        count = min(count, most, MOST_FRAMES, len(times))
        wanted, rate = set(np.linspace(0, len(times) - 1, count).round()), count / (seconds or 1)
        with _library("av", "av").open(item["files"][0]) as file:
            chosen = (x for index, x in enumerate(file.decode(video=0)) if index in wanted)
            frames = [
                np.asarray(as_shown(x.to_image().rotate(x.rotation, expand=True))) for x in chosen
            ]
    if len({frame.shape for frame in frames}) != 1:
        raise ValueError("its frames are not of one size")
    return np.stack(frames + frames[-1:] * (len(frames) % 2)), float(rate)  # they go in pairs


def audio(item: dict[str, Any], rate: int) -> Any:
    """One channel, at this sampling rate."""
    av = _library("av", "av")
    resampler, pieces, count = av.AudioResampler("dbl", "mono", rate), [], 0
    with av.open(item["files"][0]) as file:
        for frame in _with_an_end(file.decode(audio=0)):
            new = [each.to_ndarray()[0] for each in resampler.resample(frame)]
            pieces += new
            if (count := count + sum(map(len, new))) > MOST_SECONDS * rate:
                raise ValueError(f"it is longer than {MOST_SECONDS} seconds")
    return np.concatenate(pieces).astype(np.float32)


def _with_an_end(frames: Any) -> Any:
    yield from frames
    yield None  # at which a resampler gives what it has left


def thumbnails(files: dict[str, list[list[str]]]) -> list[str]:
    """Small PNG files in base64, of a sample's first pictures."""
    found = []
    for own in files.get("image", [])[:4]:
        (small := image({"files": own})).thumbnail((192, 192))
        small.save(content := io.BytesIO(), "PNG")
        found.append(base64.b64encode(content.getvalue()).decode())
    return found
