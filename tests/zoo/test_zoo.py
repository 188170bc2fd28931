"""A dozen of the zoo's first draw, from every kind but timm and torchvision, which `make zoo` covers."""

import pytest

from tests.support.together import train_together
from tests.zoo.trial import draw

COUNTS = {
    **{"language": 2, "experts": 2, "state-space": 1, "vision": 1, "convolutional": 1},
    **{"audio": 1, "vision-language": 1, "unet": 1, "dit": 1, "vae": 1},
}


@pytest.fixture(scope="module")
def drawn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("zoo")
    return {kind: list(draw(kind, 0, count, folder)[0].values()) for kind, count in COUNTS.items()}


@pytest.fixture(scope="module")
def run(drawn, tmp_path_factory):
    return train_together([entrant for own in drawn.values() for entrant in own], tmp_path_factory.mktemp("run"))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "index"), [(kind, index) for kind, count in COUNTS.items() for index in range(count)])
def test_it_trains_as_in_plain_pytorch_and_loads_again(kind, index, drawn, run):
    drawn[kind][index].assert_matched(run)
