"""Small clips whose frames say which they are, and the `ffmpeg` program as a maker and an independent reader."""

import shutil
import subprocess

import av
import numpy as np
import pytest

LEVEL_STEP = 6
_CHROMA_LOCATION = "-v error -show_entries stream=chroma_location"
needs_ffmpeg = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program: apt-get install ffmpeg")


def counting_frames(count, size=(16, 16), blue=0):
    """Red rises with the frame's number, and green from left to right. Clips that differ in `blue` are no copies."""
    frames = np.full((count, size[1], size[0], 3), blue, np.uint8)
    frames[..., 0] = LEVEL_STEP * np.arange(count)[:, None, None] + LEVEL_STEP
    frames[..., 1] = np.linspace(40, 200, size[0])
    return frames


def write_exactly(frames, file, fps):
    with av.open(file, "w") as container:
        stream = container.add_stream("libx264rgb", fps, options={"qp": "0", "g": "4"})
        stream.height, stream.width, stream.pix_fmt = *frames.shape[1:3], "rgb24"
        for frame in [*(av.VideoFrame.from_ndarray(np.array(each), "rgb24") for each in frames), None]:
            container.mux(stream.encode(frame))


def counting_clip(file, count, fps=8, caption="a clip", **options):
    file.parent.mkdir(parents=True, exist_ok=True)
    write_exactly(counting_frames(count, **options), file, fps)
    if caption:
        file.with_suffix(".txt").write_text(caption)
    return file


def numbers_of(clip):
    """Of the frames of a counting clip, given as an example has it."""
    return (((clip[0].mean((1, 2)) + 1) * 127.5 / LEVEL_STEP).round().int() - 1).tolist()


def ffmpeg(*arguments, given=b""):
    words = [word for each in arguments for word in (each.split() if isinstance(each, str) else [str(each)])]
    done = subprocess.run(["ffmpeg", "-v", "error", "-y", "-threads", "1", *words], input=given, capture_output=True)
    assert not done.returncode, done.stderr.decode()
    return done.stdout


def shown_by_ffmpeg(file, size, filters="null", scaling=""):
    """Channels, frames, height and width."""
    if b"left" in subprocess.check_output(["ffprobe", *_CHROMA_LOCATION.split(), file]):
        scaling += ":in_h_chr_pos=0"  # before version 7.1, the scaler does not ask the stream
    scale = f"scale={size[0]}:{size[1]}:flags=bicubic+accurate_rnd+full_chroma_int{scaling}"
    raw = ffmpeg("-i", file, f"-an -vf {filters},{scale} -vsync passthrough -pix_fmt rgb24 -f rawvideo -")
    return np.frombuffer(raw, np.uint8).reshape(-1, size[1], size[0], 3).transpose(3, 0, 1, 2)
