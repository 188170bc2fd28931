"""The same images and captions, written in each form that the trainer reads."""

import csv
import io
import json
import shutil
import tarfile

from PIL import Image

from trainer.data.image_dataset import ImageDataset
from trainer.data.listing import Needs
from trainer.data.settings import DataConfig, Source


def rows_of(folder):
    return [(file, file.with_suffix(".txt").read_text()) for file in sorted(folder.glob("*.png"))]


def _images(rows, folder):
    (folder / "images").mkdir(parents=True)
    return [
        (f"images/{shutil.copy(file, folder / 'images').rpartition('/')[2]}", text) for file, text in reversed(rows)
    ]


def jsonl(rows, folder):
    lines = [json.dumps({"file_name": name, "text": text}) for name, text in _images(rows, folder)]
    (folder / "metadata.jsonl").write_text("\n".join(lines))


def kohya_json(rows, folder):
    entries = {name.rpartition(".")[0]: {"caption": text} for name, text in _images(rows, folder)}
    (folder / "metadata.json").write_text(json.dumps(entries))


def csv_table(rows, folder):
    listed = _images(rows, folder)
    with (folder / "metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("Image", "Caption"), *listed])


def _table(rows):
    import datasets

    columns = {
        "image": [{"bytes": file.read_bytes(), "path": file.name} for file, _ in rows],
        "text": [t for _, t in rows],
    }
    return datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())


def parquet(rows, folder):
    (folder / "data").mkdir(parents=True)
    _table(rows[:5]).to_parquet(folder / "data" / "train-00000.parquet")
    _table(rows[5:]).to_parquet(folder / "data" / "train-00001.parquet")
    _table(rows[:2]).to_parquet(folder / "data" / "test-00000.parquet")


def saved_arrow(rows, folder):
    _table(rows).save_to_disk(folder)


def shards(rows, folder):
    folder.mkdir(parents=True)
    for number in range(2):
        with tarfile.open(folder / f"shard-{number:03d}.tar", "w") as archive:
            for file, _ in rows[number::2]:
                for part in (file, file.with_suffix(".txt")):
                    archive.add(part, f"./{part.name}")


def write_tar(file, *members):
    with tarfile.open(file, "w") as archive:
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return file


def image_bytes(rng=None):
    image = Image.frombytes("RGB", (8, 8), rng.randbytes(192)) if rng else Image.new("RGB", (8, 8), "red")
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def lay_out(root, *names, captioned=True):
    """Images at these paths, each captioned with its own path. Other files are empty."""
    for name in names:
        (file := root / name).parent.mkdir(parents=True, exist_ok=True)
        is_image = file.suffix in (".png", ".jpg")
        file.write_bytes(image_bytes() if is_image else b"")
        if captioned and is_image:
            file.with_suffix(".txt").write_text(name)
    return root


def names(dataset, root):
    return sorted(record.name.removeprefix(f"{root}/") for record in dataset.records)


FORMS = {form.__name__: form for form in (jsonl, kohya_json, csv_table, parquet, saved_arrow, shards)}


def read(*paths, weights=None, needs=None, elsewhere=None, **options):
    sources = [Source("data.path", str(path), weights and weights[at]) for at, path in enumerate(paths)]
    return ImageDataset(sources, DataConfig(**{"resolution": 8} | options), needs or Needs(), elsewhere=elsewhere)
