"""Stock models whose weights are needed outside the call of their unit, and what their classes declare."""

from dataclasses import dataclass

import pytest
import torch
from diffusers import WanTransformer3DModel
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration, T5Config, T5EncoderModel

import trainer
from tests.support import families, reference
from tests.support.compare import assert_close, assert_follows
from tests.support.marks import wide
from tests.support.ranks import train
from trainer.models.settings import ModelConfig
from trainer.settings import WrapConfig
from trainer.sharding.modules import Traits
from trainer.sharding.plan import plan_model
from trainer.sharding.precision import Dtypes

IMAGE_TOKEN = 5
PATCHES = torch.randn(4, 4, 24, generator=torch.Generator().manual_seed(0))


def qwen2_vl():
    text = {"vocab_size": 16, "hidden_size": 24, "intermediate_size": 8, "num_hidden_layers": 2, "bos_token_id": 0}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": 0}
    text["rope_parameters"] = {"rope_type": "default", "mrope_section": [2, 2, 2], "rope_theta": 1e4}
    vision = {"depth": 2, "embed_dim": 8, "hidden_size": 24, "num_heads": 2, "patch_size": 2}
    config = Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=IMAGE_TOKEN, vision_start_token_id=4)
    return Qwen2VLForConditionalGeneration(config)


def caption_loss(model, patches):
    ids = torch.tensor([[4, IMAGE_TOKEN, 7, 8]]).repeat(len(patches), 1)
    grids, kinds = torch.tensor([[1, 2, 2]]).repeat(len(patches), 1), (ids == IMAGE_TOKEN).int()
    logits = model(ids, pixel_values=patches.flatten(0, 1), image_grid_thw=grids, mm_token_type_ids=kinds).logits
    return -logits[:, -1].log_softmax(-1)[:, 9]


@dataclass
class Caption(trainer.Task):
    def dataset(self):
        return PATCHES

    def prepare(self, example, draws):
        return {"patches": example}

    def loss(self, models, batch, phase):
        return caption_loss(models["vlm"], batch["patches"])


@pytest.mark.parametrize(
    "layout", [[], ["fsdp.activation_checkpointing=true", "fsdp.wrap_policy=size", "fsdp.min_params=1"]]
)
def test_stock_qwen2_vl(layout, tmp_path):
    (model := reference.seeded("vlm", qwen2_vl)).save_pretrained(tmp_path / "base")
    settings = ["+experiment=custom", f"task._target_={__name__}.Caption", "backend=cpu", "data.workers=0"]
    settings += [f"+models.vlm={{path: {tmp_path / 'base'}, mode: train, lr: 0.1}}", "optimizer=sgd"]
    settings += ["train.steps=2", "train.batch_size=4", "train.max_grad_norm=null", f"output_dir={tmp_path / 'run'}"]
    run = train(*settings, *layout)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(2):
        optimizer.zero_grad()
        (loss := caption_loss(model, PATCHES).mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    assert run.losses == pytest.approx(losses, abs=1e-5)
    assert_close(Qwen2VLForConditionalGeneration.from_pretrained(run.folder / "export" / "vlm"), model)


@pytest.mark.parametrize(
    "policy",
    [
        # As CLIP-L at its real size: the encoder is a unit, its layers are not, and its last layer is not in the loss.
        ["fsdp.wrap_policy=size", "fsdp.min_params=1000"],
        wide(["fsdp.wrap_policy=size", "fsdp.min_params=1"]),
        wide(["fsdp.wrap_policy=layer"]),
        wide(["fsdp.wrap_policy=whole"]),
    ],
)
def test_sdxl_trains_its_vae_and_text_encoders(policy, settings, images, tmp_path):
    reference.seeded("sdxl", families.sdxl).save_pretrained(tmp_path / "base")
    pipe = reference.load(
        tmp_path / "base", trained := ("text_encoder", "text_encoder_2", "vae"), families.StableDiffusionXLPipeline
    )
    pixels, captions = reference.read_folder(images)

    def loss(positions, indices):
        return families.sdxl_loss(pipe, pixels[indices], [captions[index] for index in indices], positions)

    rows = reference.fit(
        reference.modules_of(pipe), dict.fromkeys(trained, 2e-4), [(trained, loss)], reference.batches(13, 6, 4)
    )
    own = [
        "+experiment=sd_vae_te",
        "pipeline=sdxl",
        f"pipeline.path={tmp_path / 'base'}",
        "task.reconstruction_weight=0",
    ]
    own += ["train.steps=4", *(f"models.{name}.lr=2e-4" for name in trained)]
    run = train(*(s for s in settings if not s.startswith(("+experiment", "pipeline"))), *own, *policy)
    assert_follows(run, reference.Result(rows, pipe))
    assert "min_params=1000" not in policy[-1] or "from inside" in (run.folder / "train.log").read_text()


def plan_of(model, compute="fp32"):
    config = ModelConfig("train", wrap=WrapConfig("layer"), activation_checkpointing=False, compile=False)
    return plan_model("m", model, config, Traits(), Dtypes(compute, "fp32", "fp32"), 2)


def wan():
    sizes = {"num_attention_heads": 1, "attention_head_dim": 12, "text_dim": 4, "freq_dim": 4, "ffn_dim": 4}
    return WanTransformer3DModel(**sizes, num_layers=2)


def test_default_units_are_the_blocks_that_a_model_declares():
    model = qwen2_vl()
    kinds = {type(model.get_submodule(path)).__name__ for path in plan_of(model).blocks}
    assert kinds >= set(model._no_split_modules)
    model = torch.nn.Sequential(torch.nn.Sequential(wan()))
    assert plan_of(model).blocks == ("0.0.blocks.0", "0.0.blocks.1")


def test_modules_stay_in_fp32_where_their_library_keeps_them():
    t5 = T5EncoderModel(T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2))
    assert plan_of(t5, "fp16").uncast == ("encoder.block.0.layer.1.DenseReluDense.wo.weight",)
    assert plan_of(t5, "bf16").uncast == ()
    assert {"scale_shift_table", "blocks.1.norm2.weight"} <= set(plan_of(wan(), "bf16").uncast)
