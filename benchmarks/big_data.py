"""Writes large data sets of small JPEGs, in three shapes, in the forms that users have."""

import io
import json
import os
import tarfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

_ROWS_A_FOLDER, _ROWS_A_TAR, _ROWS_A_PARQUET, _ROWS_A_GROUP = 1000, 10_000, 100_000, 1000


def _rows(start: int, stop: int) -> Iterator[tuple[str, bytes, str]]:
    """Each row's name, image and caption. No two images have the same bytes."""
    images = []
    for size in ((16, 16), (24, 16), (16, 24)):
        Image.linear_gradient("L").resize(size).save(encoded := io.BytesIO(), "JPEG")
        images.append(encoded.getvalue())
    for row in range(start, stop):
        yield f"{row:09d}", images[row % 3] + str(row).encode(), f"an image of thing number {row}, on a table"


def _loose(folder: Path, count: int) -> Iterator[tuple[str, str]]:
    for start in range(0, count, _ROWS_A_FOLDER):
        (folder / (part := f"part-{start // _ROWS_A_FOLDER:05d}")).mkdir()
        for name, image, caption in _rows(start, min(start + _ROWS_A_FOLDER, count)):
            _write(f"{folder}/{part}/{name}.jpg", image)
            yield f"{part}/{name}", caption


def _write(file: str, data: bytes) -> None:
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT, 0o644)
    os.write(descriptor, data)
    os.close(descriptor)


def files(folder: Path, count: int) -> None:
    for name, caption in _loose(folder, count):
        _write(f"{folder}/{name}.txt", caption.encode())


def jsonl(folder: Path, count: int) -> None:
    with (folder / "metadata.jsonl").open("w") as table:
        for name, caption in _loose(folder, count):
            print(json.dumps({"file_name": f"{name}.jpg", "text": caption}), file=table)


def csv(folder: Path, count: int) -> None:
    with (folder / "metadata.csv").open("w") as table:
        print("file_name,text", file=table)
        for name, caption in _loose(folder, count):
            print(f'{name}.jpg,"{caption}"', file=table)


def tar(folder: Path, count: int) -> None:
    for start in range(0, count, _ROWS_A_TAR):
        with tarfile.open(folder / f"shard-{start // _ROWS_A_TAR:05d}.tar", "w") as archive:
            for name, image, caption in _rows(start, min(start + _ROWS_A_TAR, count)):
                for suffix, data in (("jpg", image), ("txt", caption.encode())):
                    member = tarfile.TarInfo(f"{name}.{suffix}")
                    member.size = len(data)
                    archive.addfile(member, io.BytesIO(data))


def parquet(folder: Path, count: int) -> None:
    for start in range(0, count, _ROWS_A_PARQUET):
        names, images, captions = zip(*_rows(start, min(start + _ROWS_A_PARQUET, count)), strict=True)
        cells = pa.StructArray.from_arrays([images, [f"{name}.jpg" for name in names]], ["bytes", "path"])
        file = folder / f"train-{start // _ROWS_A_PARQUET:05d}.parquet"
        pq.write_table(pa.table({"image": cells, "text": captions}), file, row_group_size=_ROWS_A_GROUP)


def chats(folder: Path, count: int) -> None:
    """Two questions and their answers in each row, about one of a thousand images."""
    names = [name for name, _ in _loose(folder, _ROWS_A_FOLDER)]
    with (folder / "chats.jsonl").open("w") as table:
        for row in range(count):
            texts = (
                f"What is thing number {row}?",
                "A grey ramp, on a table.",
                "Which way?",
                "From top to bottom.",
            )
            messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]
            print(json.dumps({"messages": messages, "image": f"{names[row % len(names)]}.jpg"}), file=table)


FORMS = {form.__name__: form for form in (files, jsonl, csv, tar, parquet, chats)}


def written(root: Path, form: str, count: int) -> Path:
    """Kept between calls, since a million files take longer to write than to index."""
    if not (folder := root / f"{form}-{count}").exists():
        (partial := root / f"{folder.name}.{os.getpid()}.partial").mkdir(parents=True)
        FORMS[form](partial, count)
        partial.rename(folder)
    return folder
