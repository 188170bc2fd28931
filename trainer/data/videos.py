"""mp4, mov, mkv and webm through PyAV: when each frame is shown, and the frames as a player shows them."""

import contextlib
import functools
import importlib.metadata
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from trainer.data import tone_mapping
from trainer.errors import InputError

SUFFIXES = frozenset((".mp4", ".m4v", ".mov", ".mkv", ".webm"))
_MATROSKA, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"wide", b"free", b"skip")
_IMAGE_BRANDS = (b"avif", b"avis", b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1", b"crx ")
_UNTAGGED = 2
_VP8_IS_SHOWN = 0x10


@functools.cache
def decoder_version() -> str:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version("av")
    return ""


def import_av() -> Any:
    try:
        import av
    except ImportError:
        raise InputError("Video files need PyAV: pip install 'fsdp-trainer[video]'.") from None
    return av


def container_of(data: bytes) -> str | None:
    """FFmpeg's name for it. FFmpeg is never left to guess, since it would follow a playlist to other files."""
    if data[:4] == _MATROSKA:
        return "matroska"
    return "mov" if data[4:8] in _FIRST_BOXES and data[8:12] not in _IMAGE_BRANDS else None


@contextlib.contextmanager
def open_video(data: bytes) -> Iterator["Video"]:
    """Raises ValueError on damage, also from inside the block."""
    av = import_av()
    try:
        with io.BytesIO(data) as file, av.open(file, format=container_of(data), metadata_errors="ignore") as container:
            yield Video(container, data)
    except av.FFmpegError as error:
        raise ValueError(f"it is damaged, or FFmpeg cannot read it: {error.strerror}") from None


class Video:
    """Times come from the packets themselves, since a header's rate, count and duration are often wrong or missing."""

    def __init__(self, container: Any, data: bytes) -> None:
        self._stream = stream = _main_stream(container)
        if _declared_size(data, stream) > len(data):
            raise ValueError("it is cut short, as an unfinished download is")
        stream.codec_context.thread_count = 1  # the loader's workers are the parallelism
        packets = (packet for packet in container.demux(stream) if packet.size and packet.pts is not None)
        self._packets = list(itertools.dropwhile(lambda packet: not packet.is_keyframe, packets))
        shown = {packet.pts: packet for packet in self._packets if self._is_shown(packet)}
        if not shown:
            raise ValueError("it has no frames")
        self._stamps = sorted(shown)
        self.time_step = float(stream.time_base)
        self.times = (np.array(self._stamps) - self._stamps[0]) * self.time_step
        usual = self.times[-1] / (len(shown) - 1) if len(shown) > 1 else self.time_step
        self.seconds = float(self.times[-1] + ((shown[self._stamps[-1]].duration or 0) * self.time_step or usual))
        self.coded_size: tuple[int, int] = stream.codec_context.width, stream.codec_context.height

    def _is_shown(self, packet: Any) -> bool:
        """Not what an edit list cuts off, nor what refers to frames before the first."""
        is_hidden = self._stream.codec_context.name == "vp8" and not memoryview(packet)[0] & _VP8_IS_SHOWN
        return not (packet.is_discard or is_hidden) and packet.pts >= self._packets[0].pts

    def size(self) -> tuple[int, int]:
        """Upright, and in square pixels."""
        [frame] = self._decoded([0])
        width = max(1, round(frame.width * (self._stream.sample_aspect_ratio or 1)))
        is_transposed, _, _ = _orientation(frame)
        return (frame.height, width) if is_transposed else (width, frame.height)

    def verify(self) -> None:
        next(self.frames([0], (16, 16)))  # not every kind of colour can be converted
        for _ in self._decoded(range(len(self.times))):
            pass

    def frames(self, places: Sequence[int], size: tuple[int, int]) -> Iterator[np.ndarray]:
        scaler, orientation = import_av().video.reformatter.VideoReformatter(), None
        for frame in self._decoded(places):
            is_transposed, across, down = orientation = orientation or _orientation(frame)
            planes = _rgb_planes(frame, size[::-1] if is_transposed else size, scaler)
            yield (planes.swapaxes(1, 2) if is_transposed else planes)[:, ::down, ::across]

    def _decoded(self, places: Sequence[int]) -> Iterator[Any]:
        """`places` rise."""
        stamps = [self._stamps[place] for place in places]
        frames = self._played(stamps)
        for place, stamp in zip(places, stamps, strict=True):
            frame = next((each for each in frames if each.pts >= stamp or each.is_corrupt), None)
            if frame is None or frame.pts != stamp or frame.is_corrupt:
                raise ValueError(f"it is damaged near {self.times[place]:.2f} s")
            yield frame

    def _played(self, stamps: list[int]) -> Iterator[Any]:
        """Those frames and what they refer to, from the last keyframe before them."""
        start = max(at for at, packet in enumerate(self._packets) if packet.is_keyframe and packet.pts <= stamps[0])
        decoder, wanted = self._stream.codec_context, set(stamps)
        may_skip = decoder.name == "h264"  # in HEVC, a higher layer may refer to a frame that is marked as unused
        decoder.flush_buffers()
        for packet in [*self._packets[start:], None]:  # None drains the decoder
            decoder.skip_frame = "NONREF" if may_skip and packet and packet.pts not in wanted else "DEFAULT"
            for frame in decoder.decode(packet):
                if frame.pts is not None and frame.pts >= self._packets[start].pts:
                    yield frame


def _main_stream(container: Any) -> Any:
    flags = import_av().stream.Disposition
    streams = [stream for stream in container.streams.video if not stream.disposition & flags.attached_pic]
    if not streams:
        raise ValueError("it has no video stream")
    stream = next((stream for stream in streams if stream.disposition & flags.default), streams[0])
    if stream.codec_context is None:
        raise ValueError("FFmpeg has no decoder for its codec")
    return stream


def _declared_size(data: bytes, stream: Any) -> int:
    """How many bytes the file should have. FFmpeg plays a cut file as a shorter one."""
    if container_of(data) == "mov":
        entries = stream.index_entries
        return entries[len(entries) - 1].pos + entries[len(entries) - 1].size if len(entries) else 0
    at = data.find(_SEGMENT, 0, 1024) + len(_SEGMENT)
    length = 9 - data[at].bit_length()  # the leading zeros of a Matroska number say how long it is
    unknown = (1 << 7 * length) - 1  # as in a live recording
    size = int.from_bytes(data[at : at + length]) & unknown
    return 0 if size == unknown else at + length + size


def _orientation(frame: Any) -> tuple[bool, int, int]:
    """Whether to swap the axes, and then the direction across and down. `frame.rotation` would miss a mirror."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist() if matrix else (1, 0, 0, 0, 1)
    is_transposed = abs(b) > abs(a)
    across, down = (c, b) if is_transposed else (a, d)
    return is_transposed, -1 if across < 0 else 1, -1 if down < 0 else 1


def _rgb_planes(frame: Any, size: tuple[int, int], scaler: Any) -> np.ndarray:
    """Channels first, with alpha if it has any."""
    flags = import_av().video.reformatter.Interpolation
    options = {"interpolation": flags.BICUBIC | flags.ACCURATE_RND, "threads": 1}  # or colours come in blocks of 2x2
    if frame.colorspace == _UNTAGGED:  # players go by the size, where FFmpeg would always take BT.601
        options["src_colorspace"] = "ITU709" if frame.width >= 1280 or frame.height > 576 else "ITU601"
    if tone_mapping.is_needed(frame.color_trc, frame.color_primaries):
        deep = _planes(scaler.reformat(frame, *size, "gbrp16le", **options), np.uint16)
        return tone_mapping.to_sdr(deep, frame.color_trc, frame.color_primaries)
    has_alpha = any(component.is_alpha for component in frame.format.components)
    return _planes(scaler.reformat(frame, *size, "gbrap" if has_alpha else "gbrp", **options), np.uint8)


def _planes(frame: Any, dtype: type) -> np.ndarray:
    planes: list[np.ndarray] = [np.frombuffer(plane, dtype).reshape(frame.height, -1) for plane in frame.planes]
    green, blue, red, *alpha = planes
    return np.stack([plane[:, : frame.width] for plane in (red, green, blue, *alpha)])
