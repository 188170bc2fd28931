"""`repa` with another encoder than DINOv2."""

import pytest
from transformers import CLIPConfig, CLIPModel

from tests.support.ranks import config_of, train
from trainer.errors import InputError
from trainer.families.base import open_pipeline


@pytest.fixture
def with_clip(settings, tmp_path):
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = CLIPConfig(text_config=tower, vision_config=tower | {"image_size": 12, "patch_size": 3})
    CLIPModel(config).save_pretrained(tmp_path / "clip")
    kept = [setting for setting in settings if not setting.startswith(("+experiment", "models"))]
    return ["+experiment=repa", *kept, f"models.encoder.path={tmp_path / 'clip'}", "models.projector.args.width=6"]


def test_a_tower_takes_another_size_than_its_own(with_clip):
    tower = "models.encoder._target_=transformers.CLIPVisionModel"
    run = train(*with_clip, tower, "task.encoder_size=9", "train.stop_at=1")
    assert -1 < run.metrics[0]["metric/cosine"] < 1


def test_a_whole_clip_is_told_to_name_its_tower(with_clip):
    with pytest.raises(InputError, match=r"Set models\.encoder\._target_ to one of its towers"):
        open_pipeline(config_of(*with_clip))
