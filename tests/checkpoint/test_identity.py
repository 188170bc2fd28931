"""A run goes on only as what it was, unless the user accepts the difference."""

import copy
import json
import random
import re
import shutil
from dataclasses import asdict, replace
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests.cli.test_sweep import CONF, results, sweep
from tests.support import tiny, toys
from tests.support.compare import assert_identical
from tests.support.marks import wide
from tests.support.ranks import command, config_of, train
from tests.support.sources import read
from trainer.config.schema import Config
from trainer.data.items import Items
from trainer.data.listing import Needs
from trainer.families.base import open_pipeline
from trainer.fields import flatten, from_plain
from trainer.models.weights import WeightFiles
from trainer.runs import identity
from trainer.runs.state import read_state

MAY_CHANGE = [pattern for patterns in identity.MAY_CHANGE.values() for pattern in patterns]


@pytest.fixture(scope="module")
def stopped(shared_settings, base, images, tmp_path_factory):
    """Settings with a model of each mode, the run stopped at step 2, and the unbroken run."""
    folder = tmp_path_factory.mktemp("stopped")
    settings = [*shared_settings, "train.steps=4", "models.text_encoder.mode=lora"]
    unbroken = train(*settings, f"output_dir={folder / 'unbroken'}", ranks=1)
    return (settings, train(*settings, "train.stop_at=2", f"output_dir={folder / 'run'}", ranks=1).folder, unbroken)


@pytest.fixture
def saved(stopped):
    return read_state(stopped[1] / "checkpoints" / "step-00000002").identity


@pytest.fixture
def resume(stopped, tmp_path):
    def go_on(*changes, **options):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        shutil.copytree(stopped[1], tmp_path / "run")
        return train(*stopped[0], *changes, f"output_dir={tmp_path / 'run'}", ranks=1, **options)

    return go_on


def another(value, rng):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int | float):
        return value + rng.choice([1, 2, 3])
    return [*value, 1] if isinstance(value, list) else 0.5 if value is None else f"{value}x"


def with_value(tree, key, value):
    *parents, leaf = key.split(".")
    section = tree = copy.deepcopy(tree)
    for parent in parents:
        section = section[parent]
    section[leaf] = value
    return tree


# What a run does with these is compared, and not their text. Each has a value that must leave the losses alone.
HARMLESS = {
    "data.check": "start",
    "pipeline.path": None,
    "pipeline.revision": None,
    "pipeline.variant": None,
    "pipeline.config_path": None,
    "models.*.path": None,
    "data.path": None,
    "data.conditioning_*": None,
    "data.rejected_*": None,
    "data.mask_*": None,
    "validation.path": None,
    "validation.fraction": None,
    "data.weight": 2,
    "data.split": "other",
    "data.subset": "other",
    "data.image_column": "image",
    "data.caption_column": "words",
    "data.encoding": "cp1252",
    "data.caption_per_line": True,
    "data.default_caption": "owl",
    "data.folder_repeats": True,
    "data.follow_links": True,
    "data.skip_unreadable": True,
    "data.max_megapixels": 3,
    "data.max_caption_length": 99,
    "validation.max_samples": 3,
    "validation.every": None,
    **dict.fromkeys(["validation.scorers", "validation.metric", "validation.goal", "validation.patience"]),
    "validation.batch_size": None,
    "roles.*": None,
    "models.vae.lr": 0.5,
    "models.vae.optimizer.*": None,
    "models.vae.schedule.*": None,
    "models.vae.ema": 0.5,
    "models.vae.stop_at": 1,
    "models.vae.lora.*": None,
    "models.unet.lora.*": None,
    "models.text_encoder.lora.path": None,
}


def test_every_config_key_is_named_or_may_change_or_is_known_to_be_harmless(saved):
    rng, plain = random.Random(0), asdict(saved.config)
    unnoticed = []
    for key, value in flatten(plain).items():
        config = from_plain(Config, with_value(plain, key, "run" if key.endswith("init_from") else another(value, rng)))
        lines = identity.changes(saved, replace(saved, config=config, task=config.task))
        if lines:  # shared settings are named as each model has them
            assert any(line.partition(":")[0].endswith(key) for line in lines), key
        elif not any(fnmatchcase(key, pattern) for pattern in MAY_CHANGE):
            unnoticed.append(key)
    assert [key for key in unnoticed if not any(fnmatchcase(key, pattern) for pattern in HARMLESS)] == []
    assert len(flatten(plain)) - len(unnoticed) > 100


def test_the_harmless_keys_leave_the_losses_or_are_refused_by_what_they_lead_to(resume, stopped, base, tmp_path):
    harmless = [f"{key}={value}" for key, value in HARMLESS.items() if value is not None and key != "data.weight"]
    harmless += ["models.unet.lora.rank=3", "models.vae.optimizer=sgd", f"models.vae.path={base / 'vae'}"]
    resumed = resume(*harmless)
    assert resumed.losses == stopped[2].losses
    assert_identical(resumed.weights, stopped[2].weights)
    for change, words in [
        ("roles.denoiser=frozen", "models.unet.mode: train -> frozen"),
        ("validation.fraction=0.2", "the data's samples: 13 -> 10"),
        ("data.weight=2", "data.weight"),
    ]:
        assert words in resume(change, status=2).output


def test_the_manual_lists_what_may_change():
    manual = (Path(__file__).parents[2] / "docs" / "checkpoints.md").read_text()
    assert [pattern for pattern in MAY_CHANGE if f"`{pattern}`" not in manual] == []


def test_every_field_of_the_bases_config_files_is_named(saved, stopped, base, tmp_path):
    rng, model = random.Random(0), shutil.copytree(base, tmp_path / "model")
    pipeline, tried = open_pipeline(config_of(*stopped[0], f"pipeline.path={model}")), 0
    assert identity.changes(saved, replace(saved, base_configs=identity.base_configs(pipeline))) == []
    for file in model.rglob("*.json"):
        original = file.read_text()
        for field, value in json.loads(original).items():
            file.write_text(json.dumps(json.loads(original) | {field: another(value, rng)}))
            lines = identity.changes(saved, replace(saved, base_configs=identity.base_configs(pipeline)))
            name = file.relative_to(model).as_posix()
            assert bool(lines) != field.endswith(("_version", "name_or_path")), (name, field)
            assert all(line.startswith(f"the base model's {name}: {field}") for line in lines)
            tried += 1
        file.write_text(original)
    assert tried > 100


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def edit_weight(file, rng):
    tensors = load_file(file)
    tensors[rng.choice(sorted(tensors))].view(-1)[0] += 1e-3
    save_file(tensors, file, metadata={"format": "pt"})


def edit_image(file):
    pixels = np.array(Image.open(file))
    pixels[3, 3, 0] ^= 1
    Image.fromarray(pixels).save(file)


EDITS = {
    "scheduler_config.json: prediction_type: epsilon -> v_prediction": lambda at, rng: edit_json(
        at / "model/scheduler/scheduler_config.json", prediction_type="v_prediction"
    ),
    "vae/config.json: scaling_factor": lambda at, rng: edit_json(at / "model/vae/config.json", scaling_factor=0.5),
    "The frozen vae": lambda at, rng: edit_weight(at / "model/vae/diffusion_pytorch_model.safetensors", rng),
    "The frozen text_encoder": lambda at, rng: edit_weight(at / "model/text_encoder/model.safetensors", rng),
    "models.unet.base weights": lambda at, rng: edit_weight(at / "model/unet/diffusion_pytorch_model.safetensors", rng),
    "the data's images differ: .*007.png$": lambda at, rng: edit_image(at / "data/007.png"),
    "the data's captions differ: .*011.png$": lambda at, rng: (at / "data/011.txt").write_text("an owl"),
}


@pytest.mark.parametrize("words", EDITS)
def test_a_changed_file_is_named(words, resume, stopped, base, images, tmp_path):
    """The first resume leaves its memory of these files in the cache."""
    model, data = shutil.copytree(base, tmp_path / "model"), shutil.copytree(images, tmp_path / "data")
    moved = f"pipeline.path={model}", f"data.path={data}"
    resume(*moved, "train.stop_at=2")
    EDITS[words](tmp_path, random.Random(words))
    output = resume(*moved, status=2).output
    assert re.search(words, output, re.MULTILINE)
    assert ("checkpoint.allow_changes=true" in output) != ("frozen" in words)


@pytest.mark.parametrize(
    ("part", "options"),
    [("masks", lambda path: {"mask_path": path}), ("images", lambda path: {"pairs": True, "rejected_path": path})],
)
def test_masks_and_rejected_images_count_by_their_content(part, options, saved, tmp_path):
    data, others = tiny.write_images(tmp_path / "data", 3), tiny.write_images(tmp_path / "others", 3, (16, 16))

    def described(folder):
        dataset = read(data, needs=Needs(masks=part == "masks"), **options(str(folder)))
        return replace(saved, data=dataset.describe())

    moved = shutil.copytree(others, tmp_path / "moved")
    assert identity.changes(described(others), described(moved)) == []
    edit_image(moved / "001.png")
    (line,) = identity.changes(described(others), described(moved))
    assert re.fullmatch(f"the data's {part} differ: .*001.png", line)


def test_export_and_sample_ask_too(stopped, base, tmp_path, capfd, forked_ranks):
    model = shutil.copytree(base, tmp_path / "model")
    edit_json(model / "scheduler" / "scheduler_config.json", beta_end=0.02)
    for name in ("export", "sample"):
        command(name, stopped[1], f"pipeline.path={model}", "-o", tmp_path / "out", status=2)
        assert "beta_end: 0.012 -> 0.02" in capfd.readouterr().err
    assert not (tmp_path / "out").exists()
    command("export", stopped[1], f"pipeline.path={model}", "checkpoint.allow_changes=true", "-o", tmp_path / "out")
    assert "0.02" in (tmp_path / "out" / "scheduler" / "scheduler_config.json").read_text()


def test_weights_are_read_for_their_fingerprint_once(stopped, base, tmp_path, monkeypatch):
    config = config_of(*stopped[0], f"pipeline.path={shutil.copytree(base, tmp_path / 'model')}")
    first = identity.base_weights(open_pipeline(config).specs["vae"], config)
    monkeypatch.setattr(WeightFiles, "read", None)
    assert identity.base_weights(open_pipeline(config).specs["vae"], config) == first


def test_a_task_field_that_the_yaml_does_not_list(toy, saved):
    train(*toy, "train.stop_at=2", ranks=1)
    assert "task.weight: 1.0 -> 2.0" in train(*toy, "+task.weight=2", ranks=1, status=2).output
    train(*toy, "+task.weight=1", ranks=1)
    # A default that has changed in the task's code, and a checkpoint that recorded no fields.
    assert identity.changes(replace(saved, task=saved.task | {"noise_offset": 1.0}), saved) == [
        "task.noise_offset: 1.0 -> 0.0"
    ]
    assert identity.changes(replace(saved, task={}, base_configs=None), saved) == []


@pytest.mark.smoke
def test_other_tensors_of_the_same_length(toy, tmp_path):
    torch.save(toys.POINTS, tmp_path / "points")
    settings = *toy, "task._target_=tests.support.toys.FromFiles", f"data.path={tmp_path / 'points'}"
    train(*settings, "train.stop_at=2", ranks=1)
    torch.save(toys.POINTS.index_fill(0, torch.tensor(7), 0), tmp_path / "points")
    assert "the data's items differ" in train(*settings, ranks=1, status=2).output


class Augmented:
    def __init__(self, noise):
        self.noise = noise

    def __len__(self):
        return 9

    def __getitem__(self, index):
        return index + self.noise()


def test_any_item_counts_and_random_augmentation_does_not():
    rng, forms = random.Random(0), [torch.tensor, np.float32, str, lambda x: {"a": [Image.new("L", (1, 1), x)]}]
    for count in (1, 2, 64, 65, 700):
        form, values = rng.choice(forms), [rng.randrange(200) for _ in range(count)]
        before = Items(list(map(form, values))).describe()
        values[rng.randrange(count)] += 1
        assert Items(list(map(form, values))).describe()[f"items/{count}"] != before[f"items/{count}"]
    for noise in (lambda: torch.rand(2), lambda: np.random.rand(2), lambda: np.random.default_rng().random(2)):
        assert Items(Augmented(noise)).describe() == Items(Augmented(noise)).describe()


def test_init_from(toy, tmp_path):
    sources = [train(*toy, f"seed={seed}", f"output_dir={tmp_path / str(seed)}", ranks=1).folder for seed in (1, 2)]
    train(*toy, "seed=1", f"checkpoint.init_from={sources[0]}", "train.stop_at=2", ranks=1)
    for other in (sources[1], "null"):
        output = train(*toy, "seed=1", f"checkpoint.init_from={other}", ranks=1, status=2).output
        assert f"checkpoint.init_from: {sources[0]} -> " in output
    moved = sources[0].rename(tmp_path / "moved")
    train(*toy, "seed=1", f"checkpoint.init_from={moved}", "train.stop_at=4", ranks=1)
    shutil.rmtree(moved)
    assert len(train(*toy, "seed=1", f"checkpoint.init_from={moved}", ranks=1).metrics) == 6


@pytest.mark.parametrize("change", ["validation.path", wide("train.steps")])
def test_a_sweep_never_ranks_old_scores_with_new_ones(change, tmp_path, capfd, forked_ranks):
    for name, points in (("points", toys.POINTS), ("held out", toys.POINTS + 1), ("other", toys.POINTS + 2)):
        torch.save(points, tmp_path / name)
    folder, settings = tmp_path / "sweep", ["devices=1", "task._target_=tests.support.toys.FromFiles"]
    settings += [f"data.path={tmp_path / 'points'}", f"validation.path={tmp_path / 'held out'}"]
    before = sweep(folder, *settings, "seed=choice(0)")
    changed = f"validation.path={tmp_path / 'other'}" if change == "validation.path" else "train.steps=3"
    command("-m", "-cd", CONF, "+experiment=toy", f"output_dir={folder}", *settings, changed, "seed=0,1", status=1)
    assert change.removeprefix("train.") in capfd.readouterr().err
    assert results(folder) == before
    ranks = [line.split(",")[:3:2] for line in (folder / "results-2.csv").read_text().splitlines()[1:]]
    assert ranks == [["1", "finished"], ["", "refused"]]
