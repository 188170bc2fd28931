"""`pipeline=autoencoder`: the jobs on a family's VAE, without the family."""

import pytest
from diffusers import AutoencoderKL

from tests.support import experiments
from tests.support.compare import assert_close, assert_metrics
from tests.support.marks import wide
from tests.support.ranks import config_of, train
from trainer import InputError
from trainer.families.base import open_pipeline


@pytest.mark.parametrize("name", ["vae", wide("vae_gan")])
def test_matches_plain_pytorch_and_exports_the_vae_alone(name, base, images, settings, tmp_path):
    case = experiments.CASES[name](base, images, tmp_path)
    own = [s for s in experiments.settings_of(case, settings) if not s.startswith(("pipe", "models.unet", "models.te"))]
    run = train(*own, "pipeline=autoencoder", f"pipeline.path={base / 'vae'}", "sample.every=6")
    assert_metrics(run, case.rows)
    assert_close(AutoencoderKL.from_pretrained(run.folder / "export" / "vae"), case.pipe.vae)
    assert "vae = AutoencoderKL.from_pretrained(" in run.output


def test_refusals(base):
    job = "+experiment=vae", "pipeline=autoencoder"
    with pytest.raises(InputError, match="trains an AutoencoderKL"):
        open_pipeline(config_of(*job, f"pipeline.path={base / 'unet'}"))
    with pytest.raises(InputError, match="multiple of 2"):
        open_pipeline(config_of(*job, f"models.vae.path={base}", "data.resolution=15"))
