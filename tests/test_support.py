"""The shortcuts that other tests take give what the long way gives."""

import pytest

from tests.support.ranks import CONF, config_of
from trainer.config.compose import compose
from trainer.config.overrides import parse


@pytest.mark.parametrize(
    "settings",
    [
        ["+experiment=sd_unet_te", "pipeline=sdxl", "precision=bf16", "optimizer=sgd", "task={noise_offset: 0.1}"],
        ["+experiment=toy", "+models.new._target_=torch.nn.Identity", "~models.middle", "train.epochs=2"],
    ],
)
def test_a_config_from_cached_files_is_hydras_own(settings):
    settings = [*settings, "output_dir=run"]
    config_of(*settings, "seed=7")  # which must leave no trace
    assert config_of(*settings) == compose([parse(setting) for setting in settings], [CONF])
