"""Start-up time and memory of a folder of captioned images, by its size."""

import io
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from trainer.config.schema import DataConfig
from trainer.data.image_dataset import ImageDataset, Needs, Source
from trainer.data.order import Order

COUNTS = (10_000, 100_000)
LATE_STEP = 1_000_000


def grow(folder: Path, start: int, stop: int) -> None:
    images = []
    for size in ((64, 64), (96, 64), (64, 96)):
        Image.effect_noise(size, 40).convert("RGB").save(encoded := io.BytesIO(), "JPEG")
        images.append(encoded.getvalue())
    for index in range(start, stop):
        file = folder / f"part-{index // 1000}" / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(images[index % 3] + str(index).encode())
        file.with_suffix(".txt").write_text(f"an image of thing number {index}, on a table")


def start_once(folder: str, cache: str) -> dict[str, float]:
    """Runs in a process of its own, so that its memory is the data set's alone."""
    opened = []
    sys.addaudithook(
        lambda event, args: opened.append(1) if event == "open" and str(args[0]).endswith(".jpg") else None
    )
    before, started = psutil.Process().memory_info().rss, time.perf_counter()
    dataset = ImageDataset(
        [Source("data.path", folder)], DataConfig(resolution=64, buckets=True, cache_dir=cache), Needs()
    )
    order, _ = Order(dataset.groups(), 32, 0), dataset.fingerprint()
    ready = time.perf_counter()
    next(order.batches(32 * LATE_STEP))
    grown = psutil.Process().memory_info().rss - before
    return {"seconds": ready - started, "bytes": grown, "opened": len(opened), "resume": time.perf_counter() - ready}


if __name__ == "__main__" and sys.argv[1:]:
    print(json.dumps(start_once(*sys.argv[1:])))
elif __name__ == "__main__":
    print("| Images | Start | Seconds | MB | Images opened | Late resume |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        for done, count in zip((0, *COUNTS), COUNTS, strict=False):
            grow(Path(scratch, "data"), done, count)
            for start in ("first", "second"):
                command = [sys.executable, "-m", "benchmarks.data_scale", f"{scratch}/data", f"{scratch}/cache-{count}"]
                row = json.loads(subprocess.check_output(command))
                cells = f"{row['seconds']:.1f} | {row['bytes'] / 1e6:.0f} | {row['opened']:,}"
                print(f"| {count:,} | {start} | {cells} | {row['resume'] * 1e3:.0f} ms |")
