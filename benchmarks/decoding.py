"""How fast one core turns 12-megapixel JPEGs into 512-pixel samples, decoded in full and at a reduced size."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import torch
from PIL import Image

from benchmarks.peers import spread
from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.settings import DataConfig, Source

_SIZE, _IMAGES, _ROUNDS = (4000, 3000), 4, 5


def write_photos(folder: Path) -> None:
    """Detail at every scale and some grain, which gives files of a camera's size."""
    rng = np.random.default_rng(0)
    for index in range(_IMAGES):
        layers = [Image.fromarray(rng.integers(0, 256, (3 * n, 4 * n, 3), dtype=np.uint8)) for n in (2, 20, 200)]
        smooth = sum(
            np.asarray(layer.resize(_SIZE), np.float32) * w for layer, w in zip(layers, (0.6, 0.3, 0.1), strict=True)
        )
        levels = smooth + rng.normal(0, 5, (*_SIZE[::-1], 1))
        Image.fromarray(levels.clip(0, 255).astype(np.uint8)).save(folder / f"{index}.jpg", quality=92)


def main() -> None:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        write_photos(Path(folder))
        megabytes = median(file.stat().st_size for file in Path(folder).glob("*.jpg")) / 1e6
        dataset = ImageDataset([Source("data.path", folder)], DataConfig(cache_dir=folder), Needs(captions=False))
        seconds: dict[bool, list[float]] = {False: [], True: []}
        for example in [*dataset.views()] * _ROUNDS:
            for reduced, times in seconds.items():
                started = time.perf_counter()
                replace(example, reduced=reduced).pixels  # noqa: B018 (decoded on first use)
                times.append(time.perf_counter() - started)
    full, reduced = (f"{1000 * median(times):.0f} ms" for times in seconds.values())
    rate = spread([slow / fast for slow, fast in zip(*seconds.values(), strict=True)], "x")
    print(f"Files of {megabytes:.1f} MB: {full} in full and {reduced} reduced, which is {rate} the rate")


if __name__ == "__main__":
    main()
