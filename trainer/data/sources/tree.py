"""The files under a folder, and how a path in a metadata file finds one of them."""

import os
import posixpath
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from trainer.data import images
from trainer.errors import InputError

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
    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.files: list[str] = []
        """Relative to the root, with forward slashes."""
        self._walk("", set())

    def _walk(self, prefix: str, above: set[Path]) -> None:
        folder = (self.root / prefix).resolve()
        if folder in above:  # a link to a folder that holds it
            return
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError as error:
            raise InputError(f"Cannot list {self.root / prefix}: {error.strerror}.") from None
        for entry in entries:
            if is_litter(entry.name):
                continue
            if entry.is_dir():
                self._walk(f"{prefix}{entry.name}/", above | {folder})
            else:
                self.files.append(prefix + entry.name)

    def with_suffix(self, *suffixes: str) -> list[str]:
        return [name for name in self.files if suffix(name) in suffixes]

    @cached_property
    def images(self) -> list[str]:
        return [name for name in self.files if suffix(name) in images.SUFFIXES]

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        spellings = defaultdict(list)
        for name in self.files:
            spellings[folded(name)].append(name)
        for name in self.images:  # kohya's metadata leaves the suffix out
            spellings[folded(stem(name))].append(name)
        return spellings

    def find(self, written: str, folder: str, where: str, *, follow_links: bool) -> str | None:
        """The file that `written` means, seen from `folder` of this tree."""
        path = written.strip().replace("\\", "/")
        name = posixpath.normpath(posixpath.join(folder, path))
        if posixpath.isabs(name):
            name = posixpath.relpath(name, self.root)
        if name.split("/")[0] == ".." or path[1:3] == ":/" or "://" in path:
            raise InputError(f"{where}: '{written}' is outside {self.root}. Paths must be relative, and stay inside.")
        found = self._spellings.get(folded(name), [])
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
