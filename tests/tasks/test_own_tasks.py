"""The public API: a user's task, run from the user's folder or from Python."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from PIL import Image, ImageStat
from transformers import AutoModelForCausalLM

import trainer
from tests.support.experiments import BUNDLED
from tests.support.ranks import command, read_metrics, train

ROOT = Path(__file__).parents[2]
SCRIPT = """
from dataclasses import dataclass
import torch, trainer

@dataclass
class Double(trainer.Task):
    def dataset(self):
        return [1.0, 2.0, 3.0]
    def prepare(self, example, draws):
        return {"x": torch.tensor([example])}
    def loss(self, models, batch, phase):
        return (models["line"](batch["x"]) - 2 * batch["x"]).square()[:, 0]

if __name__ == "__main__":
    print(trainer.train(
        "+experiment=custom", "task._target_=__main__.Double", "train.steps=30", "output_dir=run",
        "+models.line={_target_: torch.nn.Linear, args: {in_features: 1, out_features: 1}, mode: train, lr: 0.1}",
    ))
"""


@pytest.mark.wide
def test_the_distillation_example(tmp_path, forked_ranks):
    example = ROOT / "examples" / "distil"
    assert sum(len(file.read_text().splitlines()) for file in [*example.glob("*.py"), *example.glob("*/*.yaml")]) < 60
    settings = "+experiment=distil", f"data.path={ROOT / 'LICENSE'}", "train.steps=8", "task.length=8", "backend=cpu"
    command("--config-dir", example, *settings, "models.student.lr=2e-2", f"output_dir={tmp_path}")
    losses = [row["loss"] for row in read_metrics(tmp_path)]
    assert losses[-1] < 0.7 * losses[0]
    student = AutoModelForCausalLM.from_pretrained(tmp_path / "export" / "student")
    assert student.lm_head.weight is student.transformer.wte.weight
    assert not (tmp_path / "export" / "teacher").exists()


@pytest.mark.wide
def test_the_retrieval_example_stops_early_and_its_best_model_has_that_recall(tmp_path, forked_ranks, monkeypatch):
    monkeypatch.syspath_prepend(example := ROOT / "examples" / "retrieval")
    docstrings, recall = map(importlib.import_module, ("docstrings", "recall"))
    pairs = docstrings.read_pairs()[:24]
    monkeypatch.setattr(docstrings, "read_pairs", lambda: pairs)
    monkeypatch.setattr(docstrings, "HELD_OUT", 8)
    docstrings.main(tmp_path)
    data = f"data.path={tmp_path / 'train.jsonl'}", f"validation.path={tmp_path / 'validation.jsonl'}"
    short = "train.steps=12", "train.batch_size=2", "validation.every=1", "validation.patience=1", "backend=cpu"
    command("--config-dir", example, "+experiment=retrieval", *data, *short, f"output_dir={tmp_path / 'run'}")
    found = [row["validation/recall@1"] for row in read_metrics(tmp_path / "run")]
    assert len(found) < 12
    encode, (queries, passages) = recall.encoder_at(tmp_path / "run/export/student"), zip(*pairs[:8], strict=True)
    assert recall.recalls(encode(queries, 24), encode(passages, 48))["recall@1"] == max(found)


def test_the_reward_example(tmp_path, forked_ranks):
    example = ROOT / "examples" / "reward"
    settings = "+experiment=reward", f"data.path={example / 'prompts.txt'}", "backend=cpu", "fsdp.wrap_policy=whole"
    short = "train.steps=5", "train.batch_size=2", "task.steps=2", "sample.steps=2", "sample.per_prompt=1"
    command("--config-dir", example, *settings, *short, f"output_dir={tmp_path}")
    before, after = (ImageStat.Stat(Image.open(file)).mean for file in sorted(tmp_path.glob("samples/*.png")))
    assert after[0] - after[2] > before[0] - before[2] + 5, "the scorer likes red"
    assert read_metrics(tmp_path)[0]["loss/drift"] == pytest.approx(0, abs=1e-9)
    assert not {"scorer", "reference"} & {folder.name for folder in (tmp_path / "export").iterdir()}


def test_a_task_defined_in_the_calling_script_trains_and_imports_no_model_library(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    listing = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}  # the ranks inherit it
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=listing, text=True, capture_output=True)
    assert run.returncode == 0, run.stderr
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "trainer.export.writer" in imported
    assert not imported & {"diffusers", "transformers", "peft", "torchao", "huggingface_hub"}
    assert "trainer.families.latent_diffusion" not in imported
    losses = [row["loss"] for row in read_metrics(tmp_path / run.stdout.splitlines()[-1])]
    assert losses[-1] < 0.1 * losses[0]


def test_the_api_raises_on_a_bad_config():
    assert all(hasattr(trainer, name) for name in trainer.__all__)
    with pytest.raises(trainer.InputError, match=r"train\.steps"):
        trainer.train("+experiment=vae", "train.stpes=1")


@pytest.mark.smoke
def test_lora_on_a_language_model_exports_a_peft_adapter(tmp_path):
    settings = "+experiment=llava", "data.path=shapes:rings", "train.steps=3", "sample.every=0", "train.batch_size=4"
    run = train(*settings, "models.language_model.mode=lora", "models.language_model.lr=0.1", f"output_dir={tmp_path}")
    command("export", tmp_path, "export.merge_lora=true", "-o", tmp_path / "merged")
    ids, base = torch.arange(5)[None], AutoModelForCausalLM.from_pretrained(BUNDLED / "language_model")
    before = base(ids).logits
    adapted = PeftModel.from_pretrained(base, run.folder / "export" / "language_model_lora")(ids).logits
    torch.testing.assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged" / "language_model")(ids).logits, adapted
    )
    assert (adapted - before).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("models.last.args.bias_term=true", "cannot build torch.nn.Linear"),
        ("models.last._target_=builtins.dict", "not an nn.Module"),
        ("models.last.mode=lora", "is a new module"),
        ("models.first.methods=[encdoe]", "has no method 'encdoe'"),
        ("pipeline.path=somewhere", "does not apply"),
        ("data.cache=true", "no encoder to cache"),
    ],
)
def test_a_wrong_model_is_named(setting, words, toy):
    assert words in train(*toy, setting, ranks=1, status=2).output


def test_report_and_wandb(quick, tmp_path):
    prompt = "<script>alert(1)</script> cat"
    run = train(
        *quick, "train.steps=2", "sample.every=1", "sample.steps=1", f"sample.prompts={prompt}", "wandb.project=p"
    )
    page = (run.folder / "report.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;alert(1)" in page
    assert (page.count("data:image/jpeg"), page.count("<polyline"), page.count("http")) == (3, 9, 0)
    [record] = run.folder.glob(f"wandb/offline-run-*/run-{(run.folder / 'wandb_id').read_text()}.wandb")
    assert b"grad_norm/unet" in record.read_bytes()
