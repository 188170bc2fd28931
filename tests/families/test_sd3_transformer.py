"""SD3's table of position embeddings, which is constant and large."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import families, loras
from tests.support.ranks import command, config_of, train
from trainer.checkpoint.tensors import stored_tensors
from trainer.families.base import open_pipeline
from trainer.families.sd3 import Sd3TransformerSpec
from trainer.models.pretrained import DiffusersSpec

TABLE = "pos_embed.pos_embed"


@pytest.fixture
def sd3(shared_settings, tmp_path):
    families.sd3().save_pretrained(tmp_path / "base")
    kept = [setting for setting in shared_settings if not setting.startswith(("pipeline", "models"))]
    own = "pipeline=sd3", f"pipeline.path={tmp_path / 'base'}", f"pipeline.t5_tokens={families.T5_TOKENS}"
    return [*kept, *own, "roles.denoiser=lora", "roles.text_encoders=frozen", "train.steps=2"]


def checkpoint_the_table(rank):
    """As version 0.1 did."""
    Sd3TransformerSpec.__init__ = DiffusersSpec.__init__


@pytest.mark.slow
def test_a_lora_reads_the_table_from_its_base_and_saves_none(sd3, tmp_path):
    file = tmp_path / "base" / "transformer" / "diffusion_pytorch_model.safetensors"
    tensors = load_file(file)
    save_file({key: tensor for key, tensor in tensors.items() if key != TABLE}, file)
    computed = train(*sd3, "train.stop_at=1", f"output_dir={tmp_path / 'computed'}", ranks=1)
    save_file(tensors, file)
    train(*sd3, "train.stop_at=1", f"output_dir={tmp_path / 'run'}", ranks=1, prepare=checkpoint_the_table)
    run = train(*sd3, f"output_dir={tmp_path / 'run'}", ranks=1)
    assert run.losses[:1] == computed.losses

    old, new = sorted((run.folder / "checkpoints").glob("step-*"))
    assert stored_tensors(old).keys() - stored_tensors(new).keys() == {f"transformer.{TABLE}"}
    command("export", run.folder, "--step=1")
    assert (run.folder / "export" / loras.DIFFUSERS).is_file()
    command("export", run.folder, "export.merge_lora=true")
    assert torch.equal(run.weights[f"transformer.{TABLE}"], tensors[TABLE])


class LargestComputed(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta and "empty" not in str(operator):
            self.elements = max(self.elements, result.numel())
        return result


def test_building_does_not_compute_the_table(sd3, tmp_path):
    file = tmp_path / "base" / "transformer" / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pos_embed_max_size": 384}))
    with LargestComputed() as largest:
        model = open_pipeline(config_of(*sd3)).specs["transformer"].build_empty()
    assert model.get_buffer(TABLE).shape == (1, 384**2, 8)
    assert largest.elements < 384**2
