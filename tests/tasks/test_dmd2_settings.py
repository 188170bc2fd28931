"""What `dmd2` refuses."""

import pytest

from tests.support.ranks import config_of
from trainer.errors import InputError
from trainer.families.base import open_pipeline
from trainer.training.assembly import set_up_task


def test_no_prompts_are_held_out_for_a_loss_that_means_nothing():
    config = config_of("+experiment=dmd2", "validation.fraction=0.25")
    with pytest.raises(InputError, match="no validation loss"):
        set_up_task(config, open_pipeline(config))
