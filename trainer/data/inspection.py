"""The check before training: every image is decoded once, and what is wrong is counted and named."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager

from trainer.data import images
from trainer.data.memo import Memo
from trainer.data.records import Facts, Listing, Record, StoredImage
from trainer.data.settings import DataConfig
from trainer.distributed.devices import usable_cores
from trainer.errors import InputError, some_of

ProgressBar = Callable[[str, int, int], AbstractContextManager[Callable[[int, str], None]]]
_CHUNK = 256
MOST_THREADS = 16


@contextmanager
def no_progress_bar(label: str, done: int, total: int) -> Iterator[Callable[[int, str], None]]:
    yield lambda count, detail: None


def inspect(listing: Listing, config: DataConfig, memo: Memo, progress_bar: ProgressBar) -> None:
    """Gives each record its facts. Refuses what cannot be read, or drops it if the user has asked for that."""
    faults = list(listing.missing)

    def learn(stored: StoredImage) -> tuple[str, int, int]:
        data = stored.read()
        facts = Facts.of(data, images.measure(data, config.max_megapixels))
        return facts.digest, facts.width, facts.height

    def examine(record: Record) -> str | None:
        facts = []
        for index, stored in enumerate(record.images):
            try:
                stamp = f"{stored.stamp()} {config.max_megapixels} {images.DECODERS}"
                facts.append(Facts(*memo.get(stamp, lambda: learn(stored))))  # noqa: B023 (called at once)
            except images.ERRORS as error:
                second = "its rejected image: " if config.pairs else "its conditioning image: "
                return f"{record.name} ({second if index else ''}{reason(error)})"
        record.facts = tuple(facts)
        return None

    pending = [record for record in listing.records if not record.facts]
    bar = progress_bar if len(pending) > _CHUNK else no_progress_bar
    with (
        bar("checking images", 0, len(pending)) as update,
        ThreadPoolExecutor(min(usable_cores(), MOST_THREADS)) as pool,
    ):
        chunks = [pending[start : start + _CHUNK] for start in range(0, len(pending), _CHUNK)]
        for number, found in enumerate(pool.map(lambda chunk: list(map(examine, chunk)), chunks), 1):
            faults += filter(None, found)
            update(min(number * _CHUNK, len(pending)), "")
    memo.save()
    report_unreadable(faults, listing, config)
    listing.records = [record for record in listing.records if record.facts]


def report_unreadable(faults: Sequence[str], listing: Listing, config: DataConfig) -> None:
    summary = f"{len(faults)} image(s) cannot be read: {some_of(faults)}"
    if faults and not config.skip_unreadable:
        raise InputError(f"{summary}. Mend them, or leave them out with data.skip_unreadable=true.")
    listing.warnings += [f"{summary}. They are left out"] if faults else []


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
