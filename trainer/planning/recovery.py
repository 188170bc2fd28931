"""Goes on with a smaller layout when the one that `auto` chose runs out of memory.

One rank fails while the others wait in a collective, so the ranks cannot recover in place. That rank leaves a note in
the run folder, and the job starts again from its last checkpoint.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from trainer.config.layouts import MICRO_BATCH, Layout, as_overrides
from trainer.distributed.failure import is_out_of_memory
from trainer.errors import Restart
from trainer.storage.files import digest
from trainer.training.run import Run


class Recovery:
    def __init__(self, run: Run, chosen: Layout, peak: int, recomputable: Sequence[str], frugal: Layout) -> None:
        """`peak` is the estimate for `chosen`. It changes with the job, whose old notes then no longer apply."""
        self._run, self._job = run, f"{run.world.size} {chosen} {peak}"
        last_resort: Layout = {key: value for key, value in frugal.items() if key in chosen and key != "data.cache"}
        for name in recomputable:
            last_resort |= {f"models.{name}.activation_checkpointing": True, f"models.{name}.recomputed_blocks": None}
        self._layouts = [chosen]
        while (size := self._layouts[-1].get(MICRO_BATCH, 1)) > 1:
            self._layouts.append(chosen | {MICRO_BATCH: math.ceil(size / 2)})
        if any(self._layouts[-1].get(key) != value for key, value in last_resort.items()):
            self._layouts.append(chosen | last_resort)
        noted = [attempt + 1 for attempt in range(len(self._layouts) - 1) if self._note(attempt).exists()]
        self._attempt = max(run.world.gather(max(noted, default=0)))
        if self._attempt:
            run.console.say(f"That ran out of memory, so the run uses {' '.join(as_overrides(self.layout))}")

    @property
    def layout(self) -> Layout:
        return self._layouts[self._attempt]

    def _note(self, attempt: int) -> Path:
        return self._run.folder.path / f".out-of-memory-{digest(self._job)[:8]}-{attempt}"

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not is_out_of_memory(error) or self._attempt + 1 == len(self._layouts):
                raise
            self._run.folder.path.mkdir(parents=True, exist_ok=True)
            self._note(self._attempt).touch()
            raise Restart(
                f"Rank {self._run.world.rank} ran out of memory. "
                "The next start of this run takes a smaller layout, with the same global batch."
            ) from error
