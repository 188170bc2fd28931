"""Code and configs that were written against release 8ecfc4d keep working.

Never edit the fixtures to make these pass: keep the old name in trainer/compat.py.
"""

import importlib
import importlib.util
import inspect
import json
import pkgutil
import re
from fnmatch import fnmatchcase

import pytest
import torch
from PIL import Image

import trainer
from tests.support.released import RELEASE, repeat_run
from trainer.config.compose import CONF_DIR

INTERFACE = json.loads((RELEASE / "interface.json").read_text())
NEEDS_TORCH_XLA = ("trainer.backends.xla", "trainer.sharding.xla")
# The fixture lists whole modules. No user's code builds on these names in them.
INTERNAL = (
    "trainer.backends.world.World",  # the constructor, not the methods: an engine is given its world
    "trainer.data.loader.GlobalBatch",  # the constructor: only the loader makes one
    "trainer.data.shapes.*",  # draws the demo's data
    "trainer.data.text.decode_text",  # a source calls `captions_of_file`
    "trainer.models.spec.move_buffers",  # a step of the engines
    "trainer.sharding.boundaries.recompute_blocks",  # it needs the engine's state, which `transform` gives it
    "trainer.sharding.cpu_collectives.*",  # parts of the FSDP2 engine
    "trainer.sharding.local_step.*",
)


def has(owner, name):
    """A class may only declare an attribute, for its subclasses or instances to set."""
    return hasattr(owner, name) or any(name in inspect.get_annotations(kind) for kind in getattr(owner, "__mro__", ()))


def released_calls(signature):
    """The shortest call, and the longest by position and by keyword, of a signature such as `(a, b=, *, c=)`."""
    by_position, _, by_keyword = re.sub(r",? ?\*\*\w+", "", signature[1:-1]).partition("*")
    positional, keywords = re.findall(r"\w+=?", by_position), re.findall(r", (\w+=?)", by_keyword)
    required = [[name for name in names if not name.endswith("=")] for names in (positional, keywords)]
    first = int(positional[:1] == ["self"])
    for names, more in (required, (positional, keywords), (positional[:first], [*positional[first:], *keywords])):
        yield names, [name.removesuffix("=") for name in more]


def faults_of(module, name, signature):
    parent, _, leaf = name.rpartition(".")
    owner = getattr(module, parent, None) if parent else module
    if not has(owner, leaf):
        yield f"{module.__name__}.{name} is gone"
    elif signature:
        current = inspect.signature(found := getattr(owner, leaf))
        renamed = getattr(found.__init__ if inspect.isclass(found) else found, "renamed_keywords", {})
        for arguments, keywords in released_calls(signature):
            try:
                current.bind(*arguments, **{renamed.get(keyword, keyword): None for keyword in keywords})
            except TypeError as error:
                yield f"{module.__name__}.{name}{signature}: {error}"


@pytest.mark.smoke
def test_every_export_is_still_exported():
    assert set(INTERFACE["exports"]) <= set(trainer.__all__)
    assert [name for name in INTERFACE["exports"] if not hasattr(trainer, name)] == []


@pytest.mark.smoke
def test_every_module_imports_and_its_names_take_the_same_calls():
    faults = []
    for path, names in INTERFACE["modules"].items():
        if path in (*NEEDS_TORCH_XLA, "trainer.__main__"):
            assert importlib.util.find_spec(path)
            continue
        module = importlib.import_module(path)
        for name, signature in names.items():
            if not any(fnmatchcase(f"{path}.{name}", pattern) for pattern in INTERNAL):
                faults += faults_of(module, name, signature)
    assert not faults, "\n".join(dict.fromkeys(faults))


@pytest.mark.smoke
def test_no_seam_asks_more_of_its_subclasses():
    for path, released in INTERFACE["abstract"].items():
        assert set(pkgutil.resolve_name(path).__abstractmethods__) <= set(released), path


@pytest.mark.smoke
def test_every_target_is_found(monkeypatch):
    monkeypatch.syspath_prepend(CONF_DIR.parent / "examples" / "distil")
    assert [target for target in INTERFACE["targets"] if not callable(pkgutil.resolve_name(target))] == []


def test_an_old_path_gives_the_same_class():
    assert importlib.import_module("trainer.composite").Composite is trainer.Composite


def test_a_data_source_with_its_own_kind_of_picture():
    """Its `decode` does not know that large images are now decoded at a reduced size."""
    from trainer.data.records import Facts, Picture, Record

    class Grey(Picture):
        def read(self):
            return b"\xff"

        def stamp(self):
            return "white"

        def decode(self, data):
            return Image.new("RGB", (32, 32), (data[0],) * 3)

    record = Record(name="white", pictures=(Grey(),), captions=("snow",), facts=(Facts.of(b"\xff", (32, 32)),))
    assert record.pictures is record.images
    assert torch.equal(trainer.Example(record, "snow", (8, 8), (0, 0), reduced=True).pixels, torch.ones(3, 8, 8))


def test_the_released_listers_still_give_records(tmp_path):
    from benchmarks.big_data import written
    from trainer.config.schema import DataConfig
    from trainer.data.memo import Memo
    from trainer.data.sources import arrow, detect, tar
    from trainer.data.sources.tree import Tree

    config = DataConfig(check="read", cache_dir=str(tmp_path / "cache"))
    files, shards, tables = (written(tmp_path, form, 3) for form in ("files", "tar", "parquet"))
    expected = [(file.read_bytes(), (file.with_suffix(".txt").read_text(),)) for file in sorted(files.rglob("*.jpg"))]
    for listing in (
        detect.list_source("data.path", str(files), config, memo := Memo("any", config)),
        tar.list_shards(list(shards.iterdir()), config, memo),
        arrow.list_parquet(list(tables.iterdir()), Tree(tables), config),
    ):
        assert [(record.pictures[0].read(), record.captions) for record in listing.records] == expected


@pytest.mark.parametrize(
    "name", ["own_task", pytest.param("own_family", marks=pytest.mark.smoke), "own_subclasses", "own_model_spec"]
)
def test_code_written_against_the_release_trains_and_samples_as_it_did(name, tmp_path, monkeypatch):
    """The code is in tests/fixtures/8ecfc4d/project."""
    repeat_run(name, tmp_path, monkeypatch)
