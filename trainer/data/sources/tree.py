"""The files under a folder, less what runs have written there, and how a path in a metadata file finds one of them."""

import itertools
import os
import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from trainer.data import clips, images, index_files, videos
from trainer.data.listing import Reserved
from trainer.errors import InputError
from trainer.storage.files import CONFIG_HEADER, EXPORT_MARKER, RECORD

CAPTION_SUFFIXES = (".txt", ".caption")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_OUTPUT = "the output of a run"
_MARKS = (RECORD, EXPORT_MARKER, ".jobs")
_SAMPLE_FOLDER = re.compile(r"step-\d{8}-\d+")  # those of the first release have no record
_RUN_ENTRIES = {
    *("config.yaml", "metrics.jsonl", "train.log", "report.html", "wandb_id", "results.csv"),
    *("checkpoints", "samples", "export", "loras", "tensorboard", "profile", "class_images", "wandb"),
}
_CACHE_ENTRIES = ("index", "encoded", "leases", "datasets", "shards")


def media_suffixes(*, with_clips: bool) -> frozenset[str]:
    return images.SUFFIXES | videos.SUFFIXES if with_clips else images.SUFFIXES


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def suffix(name: str) -> str:
    return name[len(stem(name)) :].lower()


def stem(name: str) -> str:
    """The whole path, less its suffix."""
    bare, _, last = name.rpartition(".")
    # `splitext` takes seconds for a million names, and differs only for those that start with dots.
    return bare if bare and "/" not in last and bare[-1] not in "./" else posixpath.splitext(name)[0]


def parent_of(name: str) -> str:
    return name.rpartition("/")[0]


def folded(name: str) -> str:
    """As Windows and macOS compare names."""
    return name.lower() if name.isascii() else unicodedata.normalize("NFC", name).casefold()


class Tree:
    def __init__(
        self, root: Path, reserved: Reserved | None = None, *, is_nested: bool = True, with_clips: bool = False
    ) -> None:
        self.root, self._with_clips = root.absolute(), with_clips
        self.reserved, self._is_nested = reserved or {}, is_nested
        self.files: list[str] = []
        """Relative to the root, with forward slashes."""
        self.skipped: dict[str, str] = {}
        """The folders that are not data, and why."""
        self._links: set[str] = set()
        self._walk("", set())

    def another(self, root: Path) -> "Tree":
        """Read by the same rules."""
        return Tree(root, self.reserved, with_clips=self._with_clips)

    def _walk(self, prefix: str, above: set[Path]) -> None:
        folder = (self.root / prefix).resolve()
        if folder in above:  # a link to a folder that holds it
            return
        watching = os.fspath(self.root / prefix)
        index_files.watch(watching)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            raise InputError(f"Cannot list {self.root / prefix}: {error.strerror}.") from None
        if prefix and (reason := _why_not_data(folder, entries, self.reserved)):
            self.skipped[prefix] = reason
            index_files.unwatch(watching)  # runs write there
            for name in entries.keys() & {*_MARKS, "model_index.json", "config.yaml", "grid.png"}:
                index_files.watch_presence(f"{watching}/{name}")
            return
        own = set() if prefix else _own_entries(folder, entries, self.reserved)
        for name in sorted(entries):
            if is_litter(name):
                continue
            if (entry := entries[name]).is_symlink():
                self._links.add(prefix + name)
                # Unlike the entry's own test, this one does not raise on a link that leads to itself.
                is_folder = os.path.isdir(entry)  # noqa: PTH112
                if not os.path.exists(entry):  # noqa: PTH110 (it may lead to a disk that is not mounted yet)
                    index_files.watch_presence(entry.path)
            else:
                is_folder = entry.is_dir()
            if name in own:
                self.skipped |= {f"{name}/": _OUTPUT} if is_folder else {}
            elif is_folder and not self._is_nested:
                self.skipped[f"{name}/"] = "no subset of their own"
            elif is_folder:
                first = len(self.files)
                self._walk(f"{prefix}{name}/", above | {folder})
                self._links.update(self.files[first:] if entry.is_symlink() else ())
            else:
                self.files.append(prefix + name)

    def with_suffix(self, *suffixes: str) -> list[str]:
        places = sorted(itertools.chain.from_iterable(self._by_suffix.get(each, ()) for each in set(suffixes)))
        return list(map(self.files.__getitem__, places))

    @cached_property
    def _by_suffix(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for at, name in enumerate(self.files):  # no name starts with a dot, and a folder's suffix is never asked for
            places[name[name.rfind(".") :].lower()].append(at)
        return places

    @cached_property
    def _plain_files(self) -> set[str]:
        """Those that are reached through no link, and that a row can name in just this spelling."""
        return {name for name in self.files if "\\" not in name and name == name.strip()} - self._links

    def spelled_exactly(self, written: str, folder: str) -> str | None:
        """Spares most rows the search, and the look at their links."""
        name = f"{folder}/{written}" if folder else written
        return name if name in self._plain_files else None

    @cached_property
    def images(self) -> list[str]:
        """With the clips, if they are read."""
        return self.with_suffix(*media_suffixes(with_clips=self._with_clips))

    @property
    def unread_clips(self) -> list[str]:
        return self.with_suffix(*clips.UNREAD_SUFFIXES, *() if self._with_clips else videos.SUFFIXES)

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for name in self.files:
            spellings[folded(name)].append(name)
        for name in self.images:  # kohya's metadata leaves the suffix out
            spellings[folded(stem(name))].append(name)
        return spellings

    def locate(self, written: str, folder: str) -> str:
        """The path from the root that `written` spells, seen from `folder`. It may not exist."""
        if exact := self.spelled_exactly(written, folder):
            return exact
        name = posixpath.normpath(posixpath.join(folder, written.strip().replace("\\", "/")))
        return posixpath.relpath(name, self.root) if posixpath.isabs(name) else name

    def spelled_like(self, name: str) -> list[str]:
        if found := self._spellings.get(folded(name)):
            return found
        # A skipped folder is not searched for data, but a row that names a file in it means that file.
        is_there = name.startswith(tuple(self.skipped)) and os.path.isfile(f"{self.root}/{name}")  # noqa: PTH113
        return [name] if is_there else []

    def find(self, written: str, folder: str, where: str, *, follow_links: bool) -> str | None:
        """The file that `written` means, seen from `folder` of this tree."""
        if exact := self.spelled_exactly(written, folder):
            return exact
        path, name = written.strip().replace("\\", "/"), self.locate(written, folder)
        if name.split("/")[0] == ".." or path[1:3] == ":/" or "://" in path:
            raise InputError(f"{where}: '{written}' is outside {self.root}. Paths must be relative, and stay inside.")
        found = self.spelled_like(name)
        if name not in found and len(found) > 1:
            raise InputError(f"{where}: '{written}' could be {' or '.join(found)}.")
        if not found:
            return None
        name = name if name in found else found[0]
        if not follow_links and not os.path.realpath(f"{self.root}/{name}").startswith(self._real_homes):
            raise InputError(
                f"{where}: '{written}' is a link that leaves {self.root}. If you trust it, set data.follow_links=true."
            )
        return name

    @cached_property
    def _real_homes(self) -> tuple[str, ...]:
        real = self.root.resolve()
        # In the hub's cache, every file of a snapshot is a link to its repository's blobs.
        blobs = [above.parent / "blobs" for above in real.parents if above.name == "snapshots"]
        return tuple(f"{home}/" for home in (real, *blobs))


def _why_not_data(folder: Path, entries: Collection[str], reserved: Reserved) -> str | None:
    """For a folder below the one that the user named."""
    if _is_output(folder, entries, reserved):
        return _OUTPUT
    if folder in reserved:
        return f"this run's {reserved[folder]}"
    return "a model" if "model_index.json" in entries else None


def _own_entries(root: Path, entries: Collection[str], reserved: Reserved) -> set[str]:
    """The folder that the user named is data even if a run writes there too. These are the run's part of it."""
    own = set(_CACHE_ENTRIES) if reserved.get(root) == "data.cache_dir" else set()
    if _is_output(root, entries, reserved):
        own |= _RUN_ENTRIES
    # A photo may have this name too, but not in a folder that `sample` has made.
    return own | {"grid.png"} if _SAMPLE_FOLDER.fullmatch(root.name) else own


def _is_output(folder: Path, entries: Collection[str], reserved: Reserved) -> bool:
    return (
        reserved.get(folder) == "output_dir"
        or any(mark in entries for mark in _MARKS)
        or ("grid.png" in entries and bool(_SAMPLE_FOLDER.fullmatch(folder.name)))
        or ("config.yaml" in entries and _is_run_config(folder / "config.yaml"))
    )


def _is_run_config(file: Path) -> bool:
    if not (os.access(file, os.R_OK) and file.is_file()):
        return False
    with file.open("rb") as opened:
        return opened.read(len(CONFIG_HEADER)) == CONFIG_HEADER.encode()
