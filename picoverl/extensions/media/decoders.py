"""Decodes the files of a record's item into an image, a video's frames or audio samples."""

import base64
import importlib
import io
import itertools
from typing import Any

import numpy as np

from picoverl.extensions.media.store import Item

MAX_PIXELS = 2**26  # in an image or a frame
MAX_FRAMES = 768
MAX_AUDIO_SECONDS = 3600
FRAMES_PER_SECOND = 2.0  # taken from a video, as Qwen's models expect


def _import(name: str, package: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"reading it needs {package}. Run `pip install {package}`") from None


# Images


def image(file: Any) -> Any:
    """Return the Pillow image in a file."""
    with _import("PIL.Image", "pillow").open(file) as opened:
        return _as_displayed(opened)


def _as_displayed(image: Any) -> Any:
    """Return the image as a viewer shows it: upright, in RGB, and on a white background."""
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"it has {image.width} x {image.height} pixels, over {MAX_PIXELS:,}")
    pillow = _import("PIL.Image", "pillow")
    image = _import("PIL.ImageOps", "pillow").exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which `convert` would clip and not scale
        image = pillow.fromarray((np.asarray(image) // 257).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = pillow.new("RGBA", image.size, "white")
        image = pillow.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


def as_png(image: Any) -> bytes:
    """Return the content of a PNG file for a Pillow image that a row holds."""
    content = io.BytesIO()
    try:
        _as_displayed(image).save(content, "PNG", compress_level=1)
    except OSError as error:
        raise ValueError(f"an image in it is damaged: {error}") from None
    return content.getvalue()


def thumbnails(files: dict[str, list[list[str]]]) -> list[str]:
    """Return a sample's first few images as small PNG files, in base64, for the report."""
    encoded = []
    for item_files in files.get("image", [])[:4]:
        small = image(item_files[0])
        small.thumbnail((192, 192))
        content = io.BytesIO()
        small.save(content, "PNG")
        encoded.append(base64.b64encode(content.getvalue()).decode())
    return encoded


# Video and audio


def video(item: Item) -> tuple[Any, float]:
    """Return an array of [frames, height, width, 3], and the rate of those frames per second."""
    if item.get("is_frames"):
        if len(item["files"]) > MAX_FRAMES:
            raise ValueError(f"it has more than {MAX_FRAMES} frames")
        frames = [np.asarray(image(file)) for file in item["files"]]
        rate = item.get("fps", FRAMES_PER_SECOND)
    else:
        frames, rate = _sample_frames(item)
    if len({frame.shape for frame in frames}) != 1:
        raise ValueError("its frames are not of one size")
    if len(frames) % 2:  # the models take frames in pairs
        frames.append(frames[-1])
    return np.stack(frames), float(rate)


def _sample_frames(item: Item) -> tuple[list[Any], float]:
    """Return evenly spaced frames of a video file, and their rate per second."""
    av = _import("av", "av")
    times = []
    with av.open(item["files"][0]) as file:  # count the frames without decoding them
        for packet in file.demux(video=0):
            if packet.pts is not None:
                times.append(float(packet.pts * packet.time_base))
    seconds = (max(times) - min(times)) * len(times) / max(1, len(times) - 1)

    count = item.get("nframes")
    if not count:
        count = round(seconds * item.get("fps", FRAMES_PER_SECOND))
        count = max(count, item.get("min_frames", 2))
    count = min(count, item.get("max_frames", MAX_FRAMES), MAX_FRAMES, len(times))
    wanted = set(np.linspace(0, len(times) - 1, count).round())

    frames = []
    with av.open(item["files"][0]) as file:
        for index, frame in enumerate(file.decode(video=0)):
            if index in wanted:
                upright = frame.to_image().rotate(frame.rotation, expand=True)
                frames.append(np.asarray(_as_displayed(upright)))
    return frames, count / (seconds or 1)


def audio(path: str, rate: int) -> Any:
    """Return the file's samples in one channel, at this sampling rate."""
    av = _import("av", "av")
    resampler = av.AudioResampler("dbl", "mono", rate)
    pieces = []
    length = 0
    with av.open(path) as file:
        for frame in itertools.chain(file.decode(audio=0), [None]):  # None flushes the resampler
            for resampled in resampler.resample(frame):
                pieces.append(resampled.to_ndarray()[0])
                length += len(pieces[-1])
            if length > MAX_AUDIO_SECONDS * rate:
                raise ValueError(f"it is longer than {MAX_AUDIO_SECONDS} seconds")
    return np.concatenate(pieces).astype(np.float32)
