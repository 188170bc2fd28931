"""What a user writes to act between steps."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.errors import InputError

if TYPE_CHECKING:
    from trainer.config.schema import Config


@dataclass
class RunContext:
    """What a callback sees of the run."""

    config: "Config"
    folder: Path
    is_main: bool
    total_steps: int
    evaluate: Callable[..., Any]
    """`evaluate(function, *arguments)` is `function(models, *arguments)` on the weights that samples use.

    It has no gradients. All ranks must call it together.
    """
    step: int = 0
    """How many steps are done."""
    wants_stop: bool = False

    def stop(self) -> None:
        """Finishes the run at this step. One rank is enough."""
        self.wants_stop = True


@dataclass
class Callback:
    """Subclasses are dataclasses, whose fields are the `callbacks.<name>.*` keys. Each method runs on every rank."""

    def on_start(self, run: RunContext) -> None:
        """Also after a resume, once `load_state_dict` has been called."""

    def is_due(self, step: int) -> bool:
        """Whether to call `on_step`, for which the host waits for the device. It must depend on `step` alone."""
        return type(self).on_step is not Callback.on_step

    def on_step(self, run: RunContext, metrics: dict[str, float]) -> None:
        """Numbers that it adds to `metrics` are logged."""

    def on_validation(self, run: RunContext, metrics: dict[str, float]) -> None:
        """As `on_step`, with the validation's metrics too. `validation.metric` may name one that it adds."""

    def on_checkpoint(self, run: RunContext, checkpoint: str) -> None:
        """Once that folder or URL is whole. Training waits for it."""

    def on_end(self, run: RunContext) -> None:
        """After the last checkpoint of a run that finishes or is stopped, and before the export."""

    def state_dict(self) -> Mapping[str, Any]:
        """Every checkpoint holds the first rank's, and a resume gives it to all ranks."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        raise InputError(f"{type(self).__name__} has state, and needs a load_state_dict for it.")
