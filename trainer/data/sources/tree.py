"""The files under a folder, and how a path in a metadata file finds one of them."""

import os
import posixpath
import sys
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from trainer.data import images
from trainer.data.sources.own_folders import OUTPUT, Reserved, own_entries, why_not_data
from trainer.errors import InputError

CAPTION_SUFFIXES = (".txt", ".caption")
_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def suffix(name: str) -> str:
    return posixpath.splitext(name)[1].lower()


def stem(name: str) -> str:
    """The whole path, less its suffix."""
    return posixpath.splitext(name)[0]


def folded(name: str) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", name).casefold()


class Tree:
    def __init__(self, root: Path, reserved: Reserved | None = None) -> None:
        self.root = root.absolute()
        self.reserved = reserved or {}
        self.files: list[str] = []
        """Relative to the root, with forward slashes."""
        self.skipped: dict[str, str] = {}
        """The folders that are not data, and why."""
        self._walk("", set())

    def _walk(self, prefix: str, above: set[Path]) -> None:
        folder = (self.root / prefix).resolve()
        if folder in above:  # a link to a folder that holds it
            return
        try:
            entries = {entry.name: entry for entry in os.scandir(folder)}
        except OSError as error:
            raise InputError(f"Cannot list {self.root / prefix}: {error.strerror}.") from None
        if prefix and (reason := why_not_data(folder, entries, self.reserved)):
            self.skipped[prefix] = reason
            return
        own = set() if prefix else own_entries(folder, entries, self.reserved)
        for name, entry in sorted(entries.items()):
            if is_litter(name):
                continue
            # Unlike the entry's own test, this one does not raise on a link that leads to itself.
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
            if name in own:
                self.skipped |= {f"{name}/": OUTPUT} if is_folder else {}
            elif is_folder:
                self._walk(f"{prefix}{name}/", above | {folder})
            else:
                self.files.append(prefix + name)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [name for name, found in zip(self.files, self._suffixes, strict=True) if found in suffixes]

    @cached_property
    def _suffixes(self) -> list[str]:
        return [sys.intern(suffix(name)) for name in self.files]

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
        blobs = [parent.parent / "blobs" for parent in real.parents if parent.name == "snapshots"]
        return tuple(f"{home}/" for home in (real, *blobs))
