"""`models.<name>.ema_of` and the settings that such a model takes from its source."""

from tests.support.ranks import config_of
from trainer.cli.job import Job
from trainer.config.overrides import parse


def test_the_state_rules_of_an_average_are_reported_as_its_sources(toy, capsys):
    rule = "models.average.state.gather=[layers]"
    config = config_of(*toy, "+models.average={ema_of: first, ema: 0.5}", rule)
    Job(config, given=[parse(rule).key]).check()
    assert "models.average.state.gather has no effect: average follows first" in capsys.readouterr().err
