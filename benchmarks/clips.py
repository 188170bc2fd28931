"""The CPU time that one thread takes to load 33 frames of 720p H.264, against the `ffmpeg` program's.

Both decode the same frames, scale them to 8-bit RGB and discard them. We also read and hash the file, and ffmpeg's time
to start, which is that of `ffmpeg -version`, is taken off. The fp32 tensor is all of `example.clip`. Where nothing is
scaled, ffmpeg by default repeats each colour sample and we interpolate, so there it is also timed with our flags.
"""

import resource
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import torch

from trainer.data.clips import read_window
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.records import reading
from trainer.data.settings import DataConfig, Source

_SIZE, _FRAMES, _RATE, _ROUNDS = (1280, 720), 33, 30, 5
_CASES = [((848, 480), 30, 0), ((848, 480), 16, 100), (_SIZE, 30, 0), (_SIZE, 16, 0)]
"""The size, the rate and the first frame of a window."""


def ffmpeg_seconds(arguments: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(["ffmpeg", "-v", "error", *arguments.split()], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def own_seconds(load: Callable[[], object]) -> float:
    started = time.process_time()
    load()
    return time.process_time() - started


def write_video(file: Path) -> None:
    """Ten seconds of motion and grain, at a streaming service's bit rate, with a keyframe every two seconds."""
    source = f"testsrc2=size={_SIZE[0]}x{_SIZE[1]}:rate={_RATE}:duration=10,noise=alls=12:allf=t"
    ffmpeg_seconds(f"-f lavfi -i {source} -c:v libx264 -preset fast -b:v 5M -g 60 -pix_fmt yuv420p {file}")


def compare(file: Path, size: tuple[int, int], fps: int, start: int) -> str:
    config = DataConfig(cache_dir=str(file.parent), frames=_FRAMES, fps=fps)
    example = ImageDataset([Source("data.path", str(file.parent), size=size)], config, Needs(captions=False)).example(0)
    window = example.window._replace(start=start)

    def as_bytes() -> None:
        with reading(example.record.images[0], example.record.info[0].digest, "the clip") as data:
            for _ in read_window(data, window, size):
                pass

    def theirs(flags: str) -> float:
        filters = f"fps={fps},scale={size[0]}:{size[1]}:flags={flags},format=rgb24"
        source = f"-threads 1 -filter_threads 1 -ss {start / fps} -i {file}"
        return ffmpeg_seconds(f"{source} -vf {filters} -frames:v {_FRAMES} -f null -") - ffmpeg_seconds("-version")

    contenders = {
        "ffmpeg": lambda: theirs("bicubic"),
        "8-bit frames": lambda: own_seconds(as_bytes),
        "fp32 tensor": lambda: own_seconds(lambda: replace(example, window=window).clip),
    }
    if size == _SIZE:
        contenders["ffmpeg with our flags"] = lambda: theirs("bicubic+accurate_rnd+full_chroma_int")
    times = {name: median(run() for _ in range(_ROUNDS)) for name, run in contenders.items()}
    figures = [f"{name} {1000 * own:.0f} ms ({own / times['ffmpeg']:.2f}x)" for name, own in times.items()]
    return f"{size[0]}x{size[1]} at {fps} a second, from frame {start}: {', '.join(figures)}"


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "clip.mp4")
        write_video(file)
        for case in _CASES:
            print(compare(file, *case), flush=True)


if __name__ == "__main__":
    main()
