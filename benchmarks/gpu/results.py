"""What became of each contender, written down as it comes and as a table at the end."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

PLAIN, TRAINER, STREAMING = "plain loop", "trainer", "trainer with streamed blocks"
OK, FAILED, OUT_OF_MEMORY, OUT_OF_TIME, NOT_RUN = "ok", "failed", "out of memory", "out of time", "not run"
KEPT_CHARACTERS = 4000
"""Of the output of something that failed."""
_CAUSE_CHARACTERS = 200
_COLUMNS = "Job", "Contender", "Images a second", "MFU", "Peak GB", "Reserved GB", "x plain, eager", "x plain, tuned"


@dataclass(frozen=True)
class Entry:
    job: str
    batch_size: int
    resolution: int
    loop: str
    tuned: bool

    @property
    def contender(self) -> str:
        return f"{self.loop}, {'tuned' if self.tuned else 'eager'}"


@dataclass(frozen=True)
class Result:
    entry: Entry
    status: str
    cause: str | None = None
    output: str | None = None
    step_seconds: float | None = None
    warm_up_seconds: float | None = None
    """Loading included, and beside the rest of its heat."""
    peak_bytes: int | None = None
    peak_reserved_bytes: int | None = None
    loss: float | None = None
    first_loss: float | None = None
    """Every contender of a job takes its first step on the same samples and noise, so these differ by rounding."""
    flops_per_sample: float | None = None
    choices: str | None = None
    """What the trainer said of its layout, its tuning, and a CUDA graph that it gave up."""

    @classmethod
    def failure(cls, entry: Entry, status: str, cause: str, output: str) -> Self:
        return cls(entry, status, cause[:_CAUSE_CHARACTERS].strip(), output[-KEPT_CHARACTERS:])

    @property
    def images_per_second(self) -> float | None:
        return self.entry.batch_size / self.step_seconds if self.status == OK and self.step_seconds else None


class Report:
    def __init__(self, file: Path, setting: dict[str, Any], peak_flops: float | None) -> None:
        """`setting`, the hardware and the versions, goes into every line."""
        self._file, self._setting, self._peak_flops = file, setting, peak_flops
        self._results: dict[Entry, Result] = {}
        self._flops_per_sample: dict[str, float] = {}
        self._tests: dict[str, Any] | None = None
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()

    @property
    def succeeded(self) -> bool:
        tests_passed = not self._tests or self._tests["status"] == OK
        return tests_passed and all(result.status == OK for result in self._results.values())

    def add_tests(self, tests: dict[str, Any]) -> None:
        self._tests = tests
        self._write({"kind": "tests"} | tests, _describe_tests(tests))

    def add(self, result: Result) -> None:
        entry = result.entry
        self._results[entry] = result
        if result.flops_per_sample:
            self._flops_per_sample[entry.job] = result.flops_per_sample
        row = {"kind": "contender"} | asdict(entry) | {k: v for k, v in vars(result).items() if k != "entry"}
        row |= {"images_per_second": result.images_per_second, "mfu": self._mfu(result)}
        row |= {"flops_per_sample": self._flops_per_sample.get(entry.job)}
        figures = zip(self._figures(result), ("images a second", "MFU", "GB", "GB reserved"), strict=True)
        words = [f"{figure} {unit}" for figure, unit in figures if figure] if result.status == OK else [result.status]
        words += filter(None, [result.cause, result.choices])
        self._write(row, f"{entry.job}, {entry.contender}: {'; '.join(words)}")

    def conclude(self) -> None:
        jobs = list(dict.fromkeys(entry.job for entry in self._results))
        entries = sorted(self._results, key=lambda entry: (jobs.index(entry.job), entry.loop, entry.tuned))
        results = [self._results[entry] for entry in entries]
        rows = [_COLUMNS, ["---"] * len(_COLUMNS), *map(self._row, results)]
        notes = [_describe_tests(self._tests)] if self._tests else []
        notes += [f"{r.entry.job}, {r.entry.contender}: {n}" for r in results if (n := r.cause or r.choices)]
        notes += [", ".join(f"{key} {value}" for key, value in self._setting.items() if value)]
        text = "\n".join([*(f"| {' | '.join(row)} |" for row in rows), "", *(f"- {note}" for note in notes)])
        self._file.with_suffix(".md").write_text(f"{text}\n")
        print(f"\n{text}", flush=True)

    def _write(self, row: dict[str, Any], line: str) -> None:
        with self._file.open("a") as file:
            print(json.dumps(row | self._setting), file=file)
        print(line, flush=True)

    def _mfu(self, result: Result) -> float | None:
        speed, flops = result.images_per_second, self._flops_per_sample.get(result.entry.job)
        return speed * flops / self._peak_flops if speed and flops and self._peak_flops else None

    def _figures(self, result: Result) -> list[str]:
        speed, mfu = result.images_per_second, self._mfu(result)
        memory = [f"{size / 1e9:.1f}" if size else "" for size in (result.peak_bytes, result.peak_reserved_bytes)]
        return [f"{speed:.2f}" if speed else result.status, f"{mfu:.1%}" if mfu else "", *memory]

    def _row(self, result: Result) -> list[str]:
        entry, speed = result.entry, result.images_per_second
        plain = {
            e.tuned: r.images_per_second for e, r in self._results.items() if (e.job, e.loop) == (entry.job, PLAIN)
        }
        ratios = [f"{speed / plain[tuned]:.2f}" if speed and plain.get(tuned) else "" for tuned in (False, True)]
        job = f"{entry.job}, {entry.batch_size} x {entry.resolution} px"
        return [job, entry.contender, *self._figures(result), *ratios]


def _describe_tests(tests: dict[str, Any]) -> str:
    counts = ", ".join(f"{count} {outcome}" for outcome, count in tests["counts"].items()) or "none finished"
    return " ".join([f"GPU tests: {tests['status']} after {tests['seconds']:.0f} s ({counts})", *tests["failures"]])
