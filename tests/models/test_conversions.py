"""Every architecture that transformers fuses or splits tensors for is read as it reads it, and written back."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.models.auto import modeling_auto as auto

from tests.support.together import stock_loader
from tests.zoo.shrink import SIZES, shrunk
from trainer.models.hub import Location
from trainer.models.pretrained import Request, pretrained_spec
from trainer.models.spec import WeightReader
from trainer.sharding.modules import Traits

pytestmark = pytest.mark.wide


def converted_classes():
    tables = (
        auto.MODEL_MAPPING_NAMES,
        auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    )
    classes = {model_type: name for table in tables for model_type, name in table.items() if isinstance(name, str)}
    for model_type, name in classes.items():
        rules = get_checkpoint_conversion_mapping(name) or get_checkpoint_conversion_mapping(model_type) or ()
        if any(isinstance(rule, WeightConverter) for rule in rules):
            yield name


def save_tiny(kind, folder):
    for derive in (False, True):
        try:
            defaults = kind.config_class().to_dict()
            changes = shrunk(defaults, SIZES[0])
            config = kind.config_class(**(changes if derive else defaults | changes))
            with torch.device("meta"):
                assert kind(copy.deepcopy(config)).num_parameters() < 5e6
            model = kind(config)
            for parameter in model.parameters():  # ones and zeros would look the same in any order
                parameter.data.normal_() if parameter.is_floating_point() else None
            model.save_pretrained(folder)
            return stock_loader(kind)(folder)
        except Exception as error:
            reason = repr(error)[:100]
    pytest.skip(f"The library cannot save and load a tiny one: {reason}")


@pytest.mark.parametrize("name", sorted(set(converted_classes())))
def test_it_is_read_and_written_as_the_library_does(name, tmp_path):
    stock = save_tiny(getattr(transformers, name), tmp_path)
    spec = pretrained_spec(Request("net"), Location("path", str(tmp_path)), None, Traits())
    weights = spec.weights
    reader = WeightReader(spec, spec.build_empty())
    for key, parameter in stock.named_parameters():
        rows = slice(len(parameter) // 2, len(parameter)) if parameter.ndim else ...
        assert torch.equal(reader.read(key, rows if parameter.ndim else None), parameter[rows]), key
    written = weights.as_stored({key: weights.read(key) for key in weights.shapes})
    torch.testing.assert_close(written, load_file(tmp_path / "model.safetensors"), atol=0, rtol=0)
