"""`clip` and `llava` train on the pixels and tokens that the stock processor gives."""

import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageOps

from tests.support.experiments import BUNDLED
from tests.support.ranks import config_of, train
from trainer import InputError
from trainer.families.base import open_pipeline
from trainer.training.assembly import set_up_task

SQUARE = {"height": 32, "width": 32}
PROCESSORS = {
    "crops": lambda: transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
    "crops with a margin": lambda: transformers.BitImageProcessorPil(size={"shortest_edge": 40}, crop_size=32),
    "squeezes": lambda: transformers.SiglipImageProcessorPil(size=SQUARE, resample=Image.Resampling.BILINEAR),
    "keeps the levels": lambda: transformers.SiglipImageProcessorPil(size=SQUARE, do_normalize=False),
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("photos"), np.random.RandomState(0)
    for index, shape in enumerate([(150, 400), (90, 33), (20, 20)]):
        Image.fromarray(random.randint(0, 256, (*shape, 3), dtype=np.uint8)).save(folder / f"{index}.jpg")
        (folder / f"{index}.txt").write_text(f"A Red circle {index}")
    return folder


def images_of(folder):
    return [Image.open(file) for file in sorted(folder.glob("*.jpg"))]


def siglip(folder, image_processor, **tokenizer_options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(BUNDLED / "clip", **tokenizer_options)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    config = transformers.SiglipConfig(text_config=text, vision_config=sizes | {"image_size": 32})
    config.architectures = ["SiglipModel"]
    config.save_pretrained(folder)
    transformers.SiglipProcessor(image_processor, tokenizer).save_pretrained(folder)
    return ["+experiment=clip", "pipeline=clip", f"models.clip.path={folder}", "pipeline.random_weights=true"]


def llava(folder, image_processor):
    shutil.copytree(BUNDLED / "vision_tower", folder)
    image_processor.save_pretrained(folder)
    language = f"models.language_model.path={BUNDLED / 'language_model'}"
    return ["+experiment=llava", "pipeline=vlm", f"models.vision_tower.path={folder}", language]


def task_of(*settings):
    config = config_of("data.resolution=32", *settings)
    return set_up_task(config, open_pipeline(config))


def prepared(task, key):
    dataset = task.dataset()
    return torch.stack([task.prepare(dataset.example(index), None)[key] for index in range(len(dataset))])


@pytest.mark.parametrize("job", [siglip, llava])
@pytest.mark.parametrize("kind", PROCESSORS)
def test_the_pixels_are_the_processors(job, kind, photos, tmp_path):
    task = task_of(*job(tmp_path / "model", processor := PROCESSORS[kind]()), f"data.path={photos}")
    assert torch.equal(prepared(task, "pixels"), processor(images_of(photos), return_tensors="pt").pixel_values)


@pytest.mark.parametrize("kind", ["crops with a margin", "keeps the levels"])
def test_flips_and_random_crops_take_effect(kind, photos, tmp_path):
    job, image = siglip(tmp_path / "model", processor := PROCESSORS[kind]()), images_of(photos)[0]
    task = task_of(*job, f"data.path={photos}", "data.flip=true")
    flipped = list(task.dataset().views())[1]
    assert torch.equal(
        task.prepare(flipped, None)["pixels"], torch.tensor(processor(ImageOps.mirror(image)).pixel_values[0])
    )
    task.config.data.crop = "random"
    crop = Image.fromarray(((flipped.pixels + 1) * 127.5).round().byte().permute(1, 2, 0).numpy())
    wanted = processor(crop, do_resize=False, do_center_crop=False, return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(task.prepare(flipped, None)["pixels"], wanted)


@pytest.mark.parametrize("kind", ["crops with a margin", "squeezes"])
def test_llava_exports_its_processor_at_the_trained_resolution(kind, photos, tmp_path):
    task = task_of(*llava(tmp_path / "tower", PROCESSORS[kind]()), f"data.path={photos}", "data.resolution=48")
    task.pipeline.finish_export(tmp_path)
    exported = transformers.AutoImageProcessor.from_pretrained(tmp_path / "image_processor")
    pixels = prepared(task, "pixels")
    assert pixels.shape[2:] == (48, 48)
    assert torch.equal(pixels, exported(images_of(photos), return_tensors="pt").pixel_values)


def test_a_processor_of_another_size_than_its_model_is_refused(tmp_path):
    with pytest.raises(InputError, match="does not give the 32x32 images"):
        task_of(*siglip(tmp_path, transformers.SiglipImageProcessorPil()))


def test_captions_keep_their_own_tokens_and_the_tokenizers_padding(tmp_path):
    options = {"extra_special_tokens": ["<sks>"], "model_max_length": 14, "padding_side": "left"}
    pipeline = task_of(*siglip(tmp_path, PROCESSORS["squeezes"](), **options)).pipeline
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert pipeline.tokenize(["a <sks>"]).tolist() == tokenizer(["a <sks>"], padding="max_length").input_ids
    spelt = tokenizer([tokenizer.eos_token], padding="max_length", truncation=True, split_special_tokens=True)
    assert pipeline.tokenize([tokenizer.eos_token]).tolist() == spelt.input_ids


def test_a_new_siglip_has_the_papers_start_and_the_stock_loss_on_large_photos(photos, tmp_path):
    job = siglip(tmp_path / "model", PROCESSORS["squeezes"]())
    still = "models.clip.lr=1e-12", "train.steps=1", "train.batch_size=3", "train.micro_batch_size=1", "sample.every=1"
    (held_out := tmp_path / "held_out").mkdir()
    for file in photos.iterdir():  # the same pixels, which copies of the same bytes would keep out of training
        (held_out / file.name).write_bytes(file.read_bytes() + b" ")
    data = f"data.path={photos}", f"validation.path={held_out}", "data.resolution=32", "data.workers=0"
    run = train(*job, *still, *data, "backend=cpu", f"output_dir={tmp_path / 'run'}")
    model = transformers.SiglipModel.from_pretrained(export := run.folder / "export" / "clip")
    assert (model.logit_scale.item(), model.logit_bias.item()) == pytest.approx((math.log(10), -10))
    captions = [file.read_text() for file in sorted(photos.glob("*.txt"))]
    processor = transformers.AutoProcessor.from_pretrained(export)
    inputs = processor(images_of(photos), captions, padding="max_length", truncation=True, return_tensors="pt")
    loss = model(inputs.input_ids, inputs.pixel_values, return_loss=True).loss.item()
    assert (run.losses[0], run.metrics[0]["validation_loss"]) == pytest.approx((loss, loss), abs=1e-5)
