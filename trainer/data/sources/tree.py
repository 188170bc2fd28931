"""The files under a folder, and how a path in a metadata file finds one of them."""

import itertools
import os
import posixpath
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from trainer.data import images, storage
from trainer.data.sources.own_folders import OUTPUT, Reserved, own_entries, why_not_data
from trainer.errors import InputError

CAPTION_SUFFIXES = (".txt", ".caption")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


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
    def __init__(self, root: Path, reserved: Reserved | None = None) -> None:
        self.root = root.absolute()
        self.reserved = reserved or {}
        self.files: list[str] = []
        """Relative to the root, with forward slashes."""
        self.skipped: dict[str, str] = {}
        """The folders that are not data, and why."""
        self._links: set[str] = set()
        self._walk("", set())

    def _walk(self, prefix: str, above: set[Path]) -> None:
        folder = (self.root / prefix).resolve()
        if folder in above:  # a link to a folder that holds it
            return
        watching = os.fspath(self.root / prefix)
        storage.watch(watching)
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            raise InputError(f"Cannot list {self.root / prefix}: {error.strerror}.") from None
        if prefix and (reason := why_not_data(folder, entries, self.reserved)):
            self.skipped[prefix] = reason
            storage.unwatch(watching)  # runs write there
            return
        own = set() if prefix else own_entries(folder, entries, self.reserved)
        for name in sorted(entries):
            if is_litter(name):
                continue
            if (entry := entries[name]).is_symlink():
                self._links.add(prefix + name)
                # Unlike the entry's own test, this one does not raise on a link that leads to itself.
                is_folder = os.path.isdir(entry)  # noqa: PTH112
            else:
                is_folder = entry.is_dir()
            if name in own:
                self.skipped |= {f"{name}/": OUTPUT} if is_folder else {}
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
        return self.with_suffix(*images.SUFFIXES)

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
