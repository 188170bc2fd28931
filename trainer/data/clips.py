"""Clips, which are videos or animated images: measures one, reads a window of it, and writes an mp4."""

import contextlib
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.data import images, videos

UNREAD_SUFFIXES = (".avi", ".wmv", ".flv", ".mpg", ".mpeg", ".mts", ".m2ts", ".ogv", ".3gp")
_COARSEST_ROUNDING = 0.001
"""Matroska keeps times in milliseconds."""
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's numbers
_X264_OPTIONS = {"crf": "18", "mbtree": "0"}  # with mbtree, the same frames do not always give the same file


class Window(NamedTuple):
    """Some frames of a clip as it is played at `fps`."""

    start: int
    frames: int
    fps: float


def is_clip(data: bytes) -> bool:
    return bool(videos.container_of(data)) or images.is_animated(data)


def _open(data: bytes) -> contextlib.AbstractContextManager[videos.Video | images.Animation]:
    return videos.open_video(data) if videos.container_of(data) else images.open_animation(data)


def measure(data: bytes, max_megapixels: float, *, decodes: bool) -> dict[str, Any]:
    """Its upright `width` and `height`, `frames` and `seconds`. If it `decodes`, any window of it can be read."""
    with _open(data) as clip:
        images.check_size(clip.coded_size, max_megapixels)
        width, height = clip.size()
        if decodes:
            clip.verify()
        return {"width": width, "height": height, "frames": len(clip.times), "seconds": clip.seconds}


def frames_in(seconds: Any, fps: Any) -> Any:
    """How many a clip has when it is played at that rate. It takes numbers or arrays."""
    return np.floor(seconds * fps + 0.5).astype(np.int64)


def read_window(data: bytes, window: Window, size: tuple[int, int]) -> Iterator[np.ndarray]:
    """Its frames, upright and scaled to `size`: uint8 and channels first, with alpha if the clip has any.

    As in FFmpeg's `fps` filter, each is the one that is on the screen in the middle of its turn.
    """
    with _open(data) as clip:
        # A frame that starts just there is not yet on the screen, to whichever side its timestamp was rounded.
        margin = 0.51 * min(clip.time_step, _COARSEST_ROUNDING)
        middles = (window.start + np.arange(window.frames) + 0.5) / window.fps - margin
        places, counts = np.unique(np.searchsorted(clip.times, middles).clip(1) - 1, return_counts=True)
        for frame, count in zip(clip.frames(places.tolist(), size), counts, strict=True):
            yield from [frame] * count


def on_white(frame: np.ndarray) -> np.ndarray:
    if len(frame) == 3:
        return frame
    return (255 - (255 - frame[:3]) * (frame[3] / np.float32(255))).round().astype(np.uint8)


def mask_levels(frame: np.ndarray, *, of_alpha: bool) -> np.ndarray | None:
    """As `images.decode_mask`."""
    if len(frame) == 3:
        return None if of_alpha else frame.max(0)
    return frame[3] if of_alpha else (frame[:3].max(0).astype(np.uint16) * frame[3] // 255).astype(np.uint8)


def brightest_level(data: bytes, *, of_alpha: bool) -> int | None:
    """Of a clip that is a mask, or holds one. None if it has no alpha."""
    brightest = 0
    with _open(data) as clip:
        for frame in clip.frames(range(len(clip.times)), clip.size()):
            levels = mask_levels(frame, of_alpha=of_alpha)
            if levels is None:
                return None
            brightest = max(brightest, int(levels.max()))
    return brightest


def encode_mp4(frames: np.ndarray, fps: float) -> bytes:
    """uint8 frames of (frames, height, width, 3), as an mp4 that browsers play. An odd side gains a line."""
    _, height, width, _ = frames.shape
    frames = np.pad(frames, [(0, 0), (0, height % 2), (0, width % 2), (0, 0)], mode="edge")
    with tempfile.TemporaryDirectory() as folder:  # moving the index to the front reopens the file by its name
        file = Path(folder, "clip.mp4")
        _write_mp4(frames, file, fps)
        return file.read_bytes()


def _write_mp4(frames: np.ndarray, file: Path, fps: float) -> None:
    av = videos.import_av()
    with av.open(f"file:{file}", "w", format="mp4", options={"movflags": "+faststart"}) as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options=dict(_X264_OPTIONS))
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt, stream.color_range, stream.thread_count = "yuv420p", _LIMITED_RANGE, 1
        stream.colorspace = stream.color_primaries = stream.color_trc = _BT709
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
