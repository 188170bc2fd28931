"""A checkpoint from someone else. Whatever code is planted in one only creates a file."""

import base64
import collections
import enum
import io
import json
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from tests.support.compare import assert_identical
from tests.support.ranks import command, config_of, exported_weights, train
from tests.support.released import FIXTURES
from trainer.checkpoint import objects
from trainer.checkpoint.dcp_storage import Reader, reported
from trainer.cli.saved_run import open_saved_run
from trainer.config.checks import instantiate
from trainer.config.overrides import parse
from trainer.errors import TRUST_CODE, InputError, RunError
from trainer.families.base import open_pipeline
from trainer.optim.saved_state import unpickle_state
from trainer.storage.files import checksum
from trainer.storage.folders import folder_at
from trainer.tasks.base import Task

MODEL = FIXTURES / "format-1" / "model"


class Touch:
    def __init__(self, file):
        self.file = str(file)

    def __reduce__(self):
        return open, (self.file, "w")


def replace(checkpoint, name, content):
    """With a checksum to match."""
    (checkpoint / name).write_bytes(content)
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"][name] = {"bytes": len(content), "xxh3_128": checksum(checkpoint / name)}
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))


def change_state(checkpoint, change):
    state = json.loads((checkpoint / "state.json").read_text())
    change(state)
    replace(checkpoint, "state.json", json.dumps(state).encode())


def change_config(checkpoint, /, **sections):
    def merge(old, new):
        for key, value in new.items():
            old[key] = merge(old[key], value) if isinstance(old.get(key), dict) else value
        return old

    change_state(checkpoint, lambda state: merge(state["identity"]["config"], sections))


@pytest.fixture
def theirs(tmp_path):
    run = shutil.copytree(FIXTURES / "format-1" / "run", tmp_path / "theirs")
    checkpoint = run / "checkpoints" / "step-00000003"
    change_config(checkpoint, pipeline={"path": str(MODEL)})
    return checkpoint


@pytest.fixture
def mark(tmp_path, monkeypatch):
    """Made by importing `planted`, which is on the import path, or by a `Touch`."""
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "planted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path / "code")
    yield tmp_path / "ran"
    assert not (tmp_path / "ran").exists()


@pytest.mark.smoke
@pytest.mark.parametrize("content", ["a call", "a chain", "no metadata", "cut short"])
def test_metadata_is_only_a_list_of_tensors(content, theirs, mark, capsys):
    contents = {
        "a call": pickle.dumps(Touch(mark)),
        "a chain": b"\x80\x04ctorch.distributed.checkpoint.filesystem\nio.open\n(V%b\nVw\ntR." % bytes(mark),
        "no metadata": pickle.dumps([1]),
        "cut short": (theirs / ".metadata").read_bytes()[:500],
    }
    replace(theirs, ".metadata", contents[content])
    command("export", theirs, TRUST_CODE, status=2)
    assert "is not a list of tensors" in capsys.readouterr().err


@pytest.mark.parametrize("listed_as", ["bytes", "tensor"])
def test_an_item_that_is_no_tensor_is_not_unpickled(listed_as, tmp_path, mark):
    dcp.save({"weight": torch.ones(1)}, checkpoint_id=tmp_path / "saved", no_dist=True)
    metadata = dcp.FileSystemReader(tmp_path / "saved").read_metadata()
    [(index, place)] = metadata.storage_data.items()
    torch.save(Touch(mark), item := io.BytesIO())
    place.length = (tmp_path / "saved" / place.relative_path).write_bytes(item.getvalue())
    if listed_as == "bytes":
        metadata.state_dict_metadata["weight"] = BytesStorageMetadata()
        metadata.storage_data = {type(index)("weight"): place}
    (tmp_path / "saved" / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match="tensor"), reported("Cannot read"):
        dcp.load({"weight": torch.zeros(1)}, storage_reader=Reader(folder_at(tmp_path / "saved")), no_dist=True)


def extra(target, **args):
    return {
        "models": {
            "extra": {"_target_": target, "args": args, "strategy": None, "wrap": {"policy": "whole", "min_params": 1}}
        }
    }


@pytest.mark.parametrize(
    "sections",
    [
        {"task": {"_target_": "planted.Task"}},
        {"task": {"_target_": "planted.Task"}, "checkpoint": {"trust_code": True}},
        {"pipeline": {"_target_": "planted.Family"}},
        {"pipeline": {"processor_args": {"trust_remote_code": True}}},
        {"data": {"path": "reference://::index.json"}},
        extra("planted.Net"),
        extra("trainer.storage.files.os.system"),
        extra("trainer.storage.files.write_atomically"),
        extra("trainer.tasks.networks.torch.load"),
        extra("trainer.tasks.networks:torch.hub.load"),
        extra("trainer.tasks.networks.InputError"),
        extra("trainer.train"),
        extra("torch.load"),
        extra("transformers.pipeline"),
        extra("transformers.dynamic_module_utils.get_class_from_dynamic_module"),
        extra("diffusers.DiffusionPipeline"),
        extra("diffusers.UNet2DModel.from_pretrained"),
        extra("transformers.GPT2Model", attn_implementation="someone/kernel"),
        extra("transformers.DPTModel", backbone_kwargs={"trust_remote_code": True}),
    ],
    ids=str,
)
def test_a_saved_config_chooses_no_code(sections, theirs, mark, capsys):
    change_config(theirs, **sections)
    for name in ("export", "sample"):
        command(name, theirs, status=2)
        assert f"add {TRUST_CODE}." in capsys.readouterr().err


@pytest.mark.parametrize(
    "target",
    [
        "torch.nn.Linear",
        "transformers.GPT2Model",
        "transformers.AutoModelForTokenClassification",
        "diffusers.UNet2DModel",
        "trainer.tasks.networks.projector",
    ],
)
def test_stock_models_need_no_trust_and_the_saved_import_paths_are_dropped(target, theirs):
    change_config(theirs, import_paths=["their/code"], **extra(target))
    config = open_saved_run(theirs, None, [], []).config
    assert (config.models["extra"]._target_, config.import_paths) == (target, [])
    assert open_saved_run(theirs, None, [parse(TRUST_CODE)], []).config.import_paths == ["their/code"]


def test_a_model_is_not_exported_outside_the_export(theirs, capsys):
    change_config(theirs, models={"../beside": extra("torch.nn.Identity")["models"]["extra"]})
    command("export", theirs, status=2)
    assert "../beside" in capsys.readouterr().err


def test_a_run_folder_chooses_no_kind_of_store(theirs, capsys):
    run = theirs.parents[1]
    shutil.rmtree(theirs)
    (run / "config.yaml").write_text("checkpoint: {dir: 'reference://::index.json'}")
    command("export", run, status=2)
    assert "If you trust that" in capsys.readouterr().err


@pytest.mark.parametrize("entry", [["planted", "Tokenizer"], ["diffusers", "DiffusionPipeline"]])
def test_the_index_of_a_base_model_chooses_no_code(entry, tmp_path, mark):
    model = shutil.copytree(MODEL, tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"scheduler": entry}))
    save_file({"cond_stage_model.weight": torch.ones(1)}, model / "one.safetensors")
    for path in (model, model / "one.safetensors")[: 1 + (entry[0] == "planted")]:
        with pytest.raises(InputError, match=r"planted|is a DiffusionPipeline"):
            open_pipeline(config_of("+experiment=sd_unet_te", "pipeline=sd15", f"pipeline.path={path}"))


@pytest.mark.parametrize("text", ["${oc.env:HOME}", r"\${oc.env:HOME}", r"a\\${b", "${"])
def test_an_interpolation_in_a_saved_task_is_text(text):
    assert instantiate("task", {"_target_": "tests.support.toys.Regression", "kind": text}, Task).kind == text


def test_a_resume_imports_and_unpickles_nothing_and_ones_own_run_exports_on_trust(toy, tmp_path, mark):
    run = train(*toy, "train.steps=1", ranks=1)
    command("export", run.folder, "-o", tmp_path / "again", status=2)
    command("export", run.folder, TRUST_CODE, "-o", tmp_path / "again")
    assert_identical(exported_weights(tmp_path / "again"), run.weights)

    checkpoint = run.folder / "checkpoints" / "step-00000001"
    change_config(checkpoint, task={"_target_": "planted.Task"}, checkpoint={"trust_code": True})
    pickled = {"optimizer.last/state._pickled": base64.b64encode(pickle.dumps({"a": Touch(mark)})).decode()}
    change_state(checkpoint, lambda state: state["optimizer_values"].update(pickled))
    assert "io.open. If you trust" in train(*toy, ranks=1, status=2).output


class Side(enum.Enum):
    LEFT = 1


@dataclass
class Projector:
    rank: int


class Own(torch.optim.SGD):
    pass


def read_back(state, **options):
    return unpickle_state(pickle.dumps(state, 4), {}.get, Own, **{"trusted": False} | options)


def test_an_optimizer_gets_back_containers_numbers_and_its_own_objects():
    state = {"own": [Projector(4), Side.LEFT], 2: {1j}, "counts": collections.defaultdict(int, a=np.float32(1.5))}
    state |= {"kinds": (torch.bfloat16, torch.Size([2]), torch.device("cpu")), "recent": collections.deque([1], 2)}
    assert read_back(state) == state
    np.testing.assert_array_equal(read_back({"a": np.eye(3, 2, dtype=">i4").T})["a"], np.eye(2, 3))


class Constructs:
    def __reduce__(self):
        return Projector, (4,)


@pytest.mark.parametrize("value", [read_back, Projector, Constructs(), Path(), np.array([None])])
def test_other_optimizer_state_needs_trust(value):
    with pytest.raises(InputError, match=TRUST_CODE):
        read_back({"value": value})
    assert "value" in read_back({"value": value}, trusted=True)


class Pointers:
    def __reduce__(self):
        return np.ndarray, ((1,), "O", bytearray(8))


def test_a_tasks_state_holds_arrays_of_numbers_and_none_of_pointers(mark):
    state = objects.unpack(objects.pack({"task.a": [np.eye(2, dtype="f2"), np.int64(3)]}), torch.device("cpu"))
    np.testing.assert_equal(state, {"task.a": [np.eye(2), 3]})
    for value in (Pointers(), Touch(mark)):
        torch.save({"task.a": value}, packed := io.BytesIO())
        with pytest.raises(RunError, match="other than data"):
            objects.unpack(torch.tensor(list(packed.getvalue()), dtype=torch.uint8), torch.device("cpu"))
