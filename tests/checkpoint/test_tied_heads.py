"""Version 0.1 tied a head to its embeddings even where the base's files held another, as Flan-T5's do."""

from dataclasses import dataclass

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import T5Config, T5ForConditionalGeneration

from tests.support import reference
from tests.support.ranks import train
from trainer import Task


@dataclass
class Repeat(Task):
    def dataset(self):
        return torch.arange(12).view(4, 3)

    def prepare(self, example, draws):
        return {"ids": example}

    def loss(self, models, batch, phase):
        return -models["t5"](batch["ids"], decoder_input_ids=batch["ids"]).logits.log_softmax(-1)[:, -1, 0]


def test_a_checkpoint_with_a_tied_head_resumes_and_exports_tied(tmp_path):
    config = T5Config(vocab_size=12, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2, dropout_rate=0.0)
    reference.seeded("t5", lambda: T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "base")
    settings = ["+experiment=custom", f"task._target_={__name__}.Repeat", "backend=cpu", "data.workers=0"]
    settings += [f"+models.t5={{path: {tmp_path / 'base'}, mode: train, lr: 0.1}}", "train.steps=3"]
    unbroken = train(*settings, f"output_dir={tmp_path / 'unbroken'}", ranks=1)
    train(*settings, f"output_dir={tmp_path / 'run'}", "train.stop_at=1", ranks=1)
    file = tmp_path / "base" / "model.safetensors"
    save_file({k: v.clone() for k, v in load_file(file).items()} | {"lm_head.weight": torch.ones(12, 4)}, file)
    run = train(*settings, f"output_dir={tmp_path / 'run'}", "checkpoint.allow_changes=true", ranks=1)
    assert run.losses == pytest.approx(unbroken.losses, abs=1e-6)
    assert torch.equal(run.weights["t5.lm_head.weight"], unbroken.weights["t5.shared.weight"])
