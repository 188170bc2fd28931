"""Finds the fastest layout that fits, with few estimates."""

import bisect
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from trainer.config.checks import MICRO_BATCH, Layout
from trainer.planning.trace import Estimate
from trainer.sharding.plan import ModelPlan

_WORTH_A_SEARCH = 1.1
"""A layout that is slower by less than this factor is within the error of the estimated time."""
_COARSENESS = 30  # recomputing 1/30 of the blocks too many costs 1% of a step, and saves traces


def micro_batch_sizes(share: int) -> list[int]:
    """From the smallest up. Any other size would take as many micro-steps as a smaller one, and more memory."""
    return sorted({math.ceil(share / micro_steps) for micro_steps in range(1, share + 1)})


def last_that_fits(values: Sequence[int], peak_of: Callable[[int], float], room: float, slack: int = 0) -> int | None:
    """Or one up to `slack` places before it. The peak must rise along `values`.

    It does so almost linearly, so interpolation needs few tries.
    """
    if peak_of(values[-1]) <= room:
        return values[-1]
    if peak_of(values[0]) > room:
        return None
    fits, too_large = 0, len(values) - 1
    distances = [abs(value - values[0]) for value in values]
    tries = 0
    while too_large - fits > 1 + slack:
        low, high = peak_of(values[fits]), peak_of(values[too_large])
        share = (room - low) / (high - low) if tries < 3 or tries % 2 == 0 else 0.5  # halving ends it on any curve
        guess = bisect.bisect_right(distances, distances[fits] + share * (distances[too_large] - distances[fits])) - 1
        guess = min(max(guess, fits + 1 + slack), too_large - 1)
        fits, too_large = (guess, too_large) if peak_of(values[guess]) <= room else (fits, guess)
        tries += 1
    return values[fits]


def resident_key(model: str) -> str:
    return f"models.{model}.resident_blocks"


def blocks_that_fit(sizes: Mapping[str, Sequence[int]], room: float) -> dict[str, int]:
    """How many of each model's first blocks. The models keep about the same share of theirs."""
    counts = dict.fromkeys(sizes, 0)
    by_share = sorted(((at + 1) / len(own), name, at) for name, own in sizes.items() for at in range(len(own)))
    for _, name, at in by_share:
        if at == counts[name] and sizes[name][at] <= room:
            counts[name] += 1
            room -= sizes[name][at]
    return counts


class Search:
    """Over where the models are held, the micro-batch, and how many blocks are recomputed. It sets only `free` keys.

    Weights go to the host only if they do not fit with every block recomputed, and then as few as possible.
    """

    def __init__(
        self,
        plans: Mapping[str, ModelPlan],
        free: Collection[str],
        share: int,
        room: float,
        estimate: Callable[[Layout], Estimate],
        *,
        may_replicate_state: bool = True,
    ) -> None:
        """`share` is a device's part of the batch, or the micro-batch if that is not free."""
        self._plans, self._free, self._room, self._estimate = plans, free, room, estimate
        self._may_replicate_state = may_replicate_state
        self._names = sorted((n for n in plans if not plans[n].ema_of), key=lambda name: -plans[name].parameters)
        self._sizes = micro_batch_sizes(share) if MICRO_BATCH in free else [share]
        # A frozen model keeps activations only if gradients pass through it, so it comes last.
        recomputable = [name for name in self._names if f"models.{name}.activation_checkpointing" in free]
        self._recomputable = sorted(recomputable, key=lambda name: not plans[name].trained)
        self._blocks = sum(len(plans[name].blocks) for name in recomputable)

    def fastest(self) -> Layout | None:
        sharded, offloaded = self._placements()
        for placement in sharded:
            if layout := self._fastest_with(placement):
                break
        else:
            return next(filter(None, map(self._fastest_with_offload, offloaded)), None)
        # Sharding everything may free enough memory to repay its collectives.
        if placement in sharded[:-1] and self._is_held_back(layout, placement):
            return min(layout, self._fastest_with(sharded[-1]) or layout, key=self._seconds)
        return layout

    def most_frugal(self) -> Layout:
        sharded, offloaded = self._placements()
        return self._layout([*sharded, *offloaded][-1], self._sizes[0], self._blocks)

    def _placements(self) -> tuple[list[Layout], list[Layout]]:
        """From the fastest to the most frugal, the largest model first: those without offload, and those with it."""
        trained_whole = [name for name in self._names if self._plans[name].mode == "train"]
        sharded = [self._move(self._names, "strategy", "replicate")]
        for name in (name for name in self._names if self._plans[name].streamed):
            sharded[0] |= self._move([name], "resident_blocks", len(self._plans[name].blocks))
        if not self._may_replicate_state:
            sharded[0] |= self._move(trained_whole, "strategy", "grad_op")
        for names, strategy in (trained_whole, "grad_op"), (self._names[:1], "full"), (self._names, "full"):
            if (placement := sharded[-1] | self._move(names, "strategy", strategy)) != sharded[-1]:
                sharded.append(placement)
        offloaded = [sharded[-1]]
        for name in self._names:
            alike = self._alike(name)
            resident = self._move(alike, "resident_blocks", None)
            placement = {key: value for key, value in offloaded[-1].items() if key not in resident}
            placement |= self._move(alike, "offload", True)
            if placement != offloaded[-1]:
                offloaded.append(placement)
        return sharded, offloaded[1:]

    def _alike(self, name: str) -> list[str]:
        """Two experts go to the host together, so that neither fills the device while it waits for its turn."""
        kinds = {other: (self._plans[other].parameters, self._plans[other].mode) for other in self._names}
        return [other for other, kind in kinds.items() if kind == kinds[name]]

    def _move(self, names: Sequence[str], option: str, value: object) -> Layout:
        """Copies that share their frozen weights must hold them in the same way."""
        move: Layout = {}
        for name in names:
            holder = self._plans[name].base_holder
            sharing = [other for other in self._names if holder and self._plans[other].base_holder == holder]
            keys = [f"models.{each}.{option}" for each in sharing or [name]]
            if all(key in self._free for key in keys):
                move |= dict.fromkeys(keys, value)
        return move

    def _layout(self, placement: Layout, size: int, recomputed: int = 0) -> Layout:
        layout = {MICRO_BATCH: size} | placement
        for name in self._recomputable:
            blocks = len(self._plans[name].blocks)
            if recomputed > 0 and blocks:
                layout[f"models.{name}.activation_checkpointing"] = True
            if 0 < recomputed < blocks:
                layout[f"models.{name}.recomputed_blocks"] = recomputed
            recomputed -= blocks
        return layout

    def _seconds(self, layout: Layout) -> float:
        return max(self._estimate(layout).busy)

    def _is_held_back(self, layout: Layout, placement: Layout) -> bool:
        """Whether it is clearly slower than it would be with all the memory that it could use."""
        return self._seconds(layout) > _WORTH_A_SEARCH * self._seconds(self._layout(placement, self._sizes[-1]))

    def _largest_size(self, placement: Layout) -> int | None:
        """With nothing recomputed."""
        return last_that_fits(self._sizes, lambda size: self._estimate(self._layout(placement, size)).peak, self._room)

    def _least_recomputed(self, placement: Layout, size: int) -> Layout | None:
        def peak_of(recomputed: int) -> float:
            # The peak of another phase, which recomputation does not change, would mislead the interpolation.
            estimate = self._estimate(self._layout(placement, size, recomputed))
            return estimate.phases["training"] if estimate.peak <= self._room else estimate.peak

        recomputed = last_that_fits(range(self._blocks, -1, -1), peak_of, self._room, self._blocks // _COARSENESS)
        return None if recomputed is None else self._layout(placement, size, recomputed)

    def _fastest_with(self, placement: Layout) -> Layout | None:
        plain_size = self._largest_size(placement)
        size = best = plain_size or self._sizes[0]
        if not plain_size and self._estimate(self._layout(placement, size, self._blocks)).peak > self._room:
            return None
        if self._blocks and self._is_held_back(self._layout(placement, size), placement):
            # Such small micro-batches keep the device waiting, so a larger one may repay its recomputation.
            larger = self._sizes[self._sizes.index(size) :]
            best = min(larger, key=lambda each: self._predicted_seconds(placement, each))
        recomputing = self._least_recomputed(placement, best) if best > size else None
        if plain_size:
            return min(filter(None, [self._layout(placement, size), recomputing]), key=self._seconds)
        return recomputing or self._least_recomputed(placement, size)

    def _fastest_with_offload(self, placement: Layout) -> Layout | None:
        frugal = self._layout(placement, self._sizes[0], self._blocks)
        best = self._with_resident_blocks(frugal)
        if best is None:
            return None
        if best == frugal:  # no blocks are to be chosen, as under FSDP's offload
            return self._fastest_with(placement)
        # Each micro-step copies the streamed blocks again, so a larger one may repay the blocks that it displaces.
        for size in self._sizes[1:]:
            layout = self._with_resident_blocks(self._layout(placement, size, self._blocks))
            if layout is None or _WORTH_A_SEARCH * self._seconds(layout) > self._seconds(best):
                break
            best = layout
        return best

    def _with_resident_blocks(self, layout: Layout) -> Layout | None:
        """Fills the room that it leaves. A block that stays adds its own size to the peak, so one more trace serves."""
        estimate = self._estimate(layout)
        if estimate.peak > self._room:
            return None
        sizes = {name: own for name, own in estimate.streamed.items() if self._move([name], "resident_blocks", 0)}
        spare = self._room - estimate.peak_with_all_models
        while True:
            filled = dict(layout)
            for name, count in blocks_that_fit(sizes, spare).items():
                filled |= self._move([name], "resident_blocks", count)
            if spare <= 0 or self._estimate(filled).peak <= self._room:
                return filled
            spare -= min(size for own in sizes.values() for size in own if size)  # two larger ones are now neighbours

    def _predicted_seconds(self, placement: Layout, size: int) -> float:
        """With as little recomputation as fits. Interpolated between the extreme layouts, so it takes no new trace."""
        smallest, largest = self._sizes[0], self._sizes[-1]
        by_rows = (size - smallest) / (largest - smallest)
        by_micro_steps = (largest - math.ceil(largest / size)) / (largest - 1)
        peaks, times = [], []
        for recomputed in 0, self._blocks:
            low, high = (self._estimate(self._layout(placement, each, recomputed)) for each in (smallest, largest))
            peaks.append(_between(low.peak, high.peak, by_rows))
            times.append(max(_between(a, b, by_micro_steps) for a, b in zip(low.busy, high.busy, strict=True)))
        if peaks[1] > self._room:
            return math.inf
        if peaks[0] <= self._room:
            return times[0]
        return _between(times[0], times[1], (peaks[0] - self._room) / (peaks[0] - peaks[1]))


def _between(start: float, end: float, share: float) -> float:
    return start + share * (end - start)
