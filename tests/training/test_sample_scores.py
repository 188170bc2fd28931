"""`validation.scorers`, against stock pipelines, stock models and torchmetrics."""

import numpy as np
import pytest
import torch
from PIL import Image
from torchmetrics.image.fid import FrechetInceptionDistance
from torchmetrics.image.kid import KernelInceptionDistance
from transformers import AutoConfig, AutoProcessor, CLIPModel, CLIPVisionModel

from tests.support import reference, tiny
from tests.support.experiments import BUNDLED
from tests.support.marks import wide
from tests.support.ranks import train
from trainer.training import sample_scores

HERE = "tests.support.judged"


class Given(torch.nn.Identity):
    def __init__(self, width):
        super().__init__()
        self.num_features = width


def by_torchmetrics(made, real):
    fid = FrechetInceptionDistance(Given(made.shape[1]))
    kid = KernelInceptionDistance(Given(made.shape[1]), subsets=1, subset_size=min(len(made), len(real)))
    for metric in (fid, kid):
        metric.update(made.double(), real=False)
        metric.update(real.double(), real=True)
    return fid.compute().item(), kid.compute()[0].item()


@pytest.mark.parametrize(("images", "width"), [(1500, 64), (40, 256)])
def test_fid_and_kid_agree_with_torchmetrics(images, width):
    generator = torch.Generator().manual_seed(0)
    made, real = (torch.randn(images, width, generator=generator) for _ in range(2))
    made = made @ torch.randn(width, width, generator=generator) / width**0.5 + 0.3
    found = sample_scores.frechet_distance(made, real), sample_scores.kernel_distance(made, real)
    assert found == pytest.approx(by_torchmetrics(made, real), rel=1e-6)


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    torch.manual_seed(0)
    model = CLIPModel(AutoConfig.from_pretrained(BUNDLED / "clip")).eval()
    model.save_pretrained(folder / "both")
    CLIPVisionModel.from_pretrained(folder / "both").save_pretrained(folder / "vision")
    processor = AutoProcessor.from_pretrained(BUNDLED / "clip")
    processor.save_pretrained(folder / "both")
    processor.image_processor.save_pretrained(folder / "vision")
    return folder, model, processor


@pytest.mark.parametrize(("ranks", "layout"), [(2, "data.cache=true"), wide(1, "train.micro_batch_size=2")])
def test_each_kind_of_scorer_judges_what_the_stock_pipeline_makes(quick, clip, tmp_path, ranks, layout):
    (folder, model, processor), held_out = clip, tiny.write_images(tmp_path / "held_out", 5)
    run = train(
        *quick,
        *("train.steps=1", "sample.steps=2", "roles.text_encoders=frozen", f"validation.path={held_out}", layout),
        *(f"+models.judge.path={folder / 'both'}", f"+models.eye.path={folder / 'vision'}"),
        "+models.pool={_target_: torch.nn.AdaptiveAvgPool2d, args: {output_size: 2}, export: false}",
        *(f"validation.scorers=[judge,eye,pool,{HERE}.redness]", "validation.metric=judge/fid"),
        ranks=ranks,
    )
    pipe, (pixels, captions) = reference.load(run.folder / "export"), reference.read_folder(held_out)
    generators = [torch.Generator().manual_seed(reference.seed_of("validation", index)) for index in range(5)]
    made = pipe(captions, tiny.SIDE, tiny.SIDE, num_inference_steps=2, generator=generators).images
    real = [Image.open(file) for file in sorted(held_out.glob("*.png"))]
    with torch.no_grad():
        inputs = [processor(images=images, return_tensors="pt") for images in (made, real)]
        both = model(**inputs[0], **processor(text=captions, padding=True, truncation=True, return_tensors="pt"))
        pooled = [model.vision_model(**each).pooler_output for each in inputs]
        levels = torch.tensor(np.stack(made)).permute(0, 3, 1, 2) / 127.5 - 1
        features = {
            "judge": [model.visual_projection(each) for each in pooled],
            "eye": pooled,
            "pool": [torch.nn.AdaptiveAvgPool2d(2)(each).flatten(1) for each in (levels, pixels)],
        }
    expected = {"judge/alignment": (both.image_embeds * both.text_embeds).sum(1).mean().item()}
    expected["redness"] = np.stack(made)[..., 0].mean() + np.mean([len(caption) for caption in captions])
    for name, pair in features.items():
        expected[f"{name}/fid"], expected[f"{name}/kid"] = by_torchmetrics(*pair)
    found = {key.partition("/")[2]: value for key, value in run.metrics[-1].items() if key.startswith("validation/")}
    assert found == pytest.approx(expected, rel=2e-3, abs=1e-4)
    assert not (run.folder / "export/judge").exists()


def test_a_distilled_student_is_scored_on_prompts_alone(clip, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("a red ring\na blue ring\n")
    run = train(
        *("+experiment=dmd2", "train.steps=1", "train.batch_size=2", "sample.every=0", f"validation.path={prompts}"),
        *(f"+models.judge.path={clip[0] / 'both'}", "validation.scorers=[judge]", f"output_dir={tmp_path / 'run'}"),
        ranks=1,
    )
    assert [key for key in run.metrics[-1] if key.startswith("validation")] == ["validation/judge/alignment"]


@pytest.mark.parametrize(
    ("scorer", "words"),
    [
        ("judge", "'judge' is no model"),
        ("vae", "vae cannot judge samples"),
        (f"{HERE}.one_number", "must give one number, or one vector of features, for each image"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused_before_the_first_step(quick, scorer, words):
    settings = "train.steps=500", "sample.steps=1", "validation.fraction=0.2", f"validation.scorers=[{scorer}]"
    run = train(*quick, *settings, ranks=1, status=2)
    assert words in run.output
    assert "step 1/" not in run.output
