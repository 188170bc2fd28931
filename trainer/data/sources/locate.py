"""Finds the files that a pattern, a URL or a hub id stands for."""

import glob
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from trainer.data import motions, shapes
from trainer.data.listing import Request
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard, version_in
from trainer.data.sources import tables, tar
from trainer.data.sources.table_files import datasets_library
from trainer.data.sources.tree import is_litter, suffix
from trainer.errors import InputError, some_of, suggest
from trainer.storage.urls import is_url, open_url, store_errors

GENERATED = "shapes:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_REMOTE_SUFFIXES = (".tar", ".parquet", ".jsonl", ".json")
_REQUESTS_AT_ONCE = 16


def check_path(key: str, path: str) -> None:
    """What can be said without listing anything."""
    local = Path(path).expanduser()
    if path.startswith(GENERATED):
        name, known = path.removeprefix(GENERATED), shapes.COLLECTIONS | motions.COLLECTIONS
        if name not in known:
            raise InputError(f"{path} does not exist. {suggest(name, known)}")
    elif path.startswith("pipe:") or (local.exists() and not (local.is_dir() or local.is_file())):
        raise InputError(f"{key}: {path} is a stream. {tar.NEEDS_OFFSETS}. Give the files, or their URL.")
    elif path.lower().endswith(tar.COMPRESSED):
        raise tar.refuse_compressed(path)
    elif not (is_url(path) or local.exists() or is_hub_id(path) or _shard_files(key, str(local))):
        raise InputError(f"{key}: {path} does not exist.")


def named_shards(request: Request) -> list[Shard]:
    """The files that a URL, a hub id or a pattern stands for today. None for any other path."""
    key, path, config = request.source.key, request.source.path, request.config
    check_path(key, path)
    # img2dataset writes a Parquet file of metadata beside each tar file, so the first kind that is there counts.
    is_text = request.needs.unit != "image"
    kinds = [(".parquet",), (".jsonl", ".json")] if is_text else [(".tar",), (".parquet",)]
    if is_url(path):
        return _remote_shards(key, path, kinds)
    if (local := Path(path).expanduser().absolute()).exists():
        return []
    if is_hub_id(path):  # an earlier release downloaded these whole, which may give another order
        was_whole = (config.check, config.shuffle) == ("start", "global") or is_text
        return [] if was_whole and config.version == 1 else _hub_shards(key, path, config, kinds)
    return [Shard.on_disk(file) for file in _shard_files(key, str(local)) if file.exists()]


def root_of(path: str, shards: Sequence[Shard]) -> tuple[str, bool]:
    """The folder that the shards' names start from, and whether the user has named that folder."""
    local = Path(path).expanduser().absolute()
    if not is_url(path) and local.is_dir():
        return str(local), True
    root, is_folder = _common_folder([shard.path for shard in shards]), is_url(path) and _is_remote_folder(path)
    return path.rstrip("/") if is_folder and root.startswith(f"{path.rstrip('/')}/") else root, is_folder


def below_url(root: str, written: str) -> str:
    """A path in a remote table, which must stay in that table's folder."""
    name = posixpath.normpath(written.strip().replace("\\", "/"))
    if not root or name.split("/")[0] in ("", "..") or re.search("[:%?#]", name):
        raise InputError(f"its image '{written[:200]}' is not in the table, nor a plain path below its folder")
    return name


def _shard_files(key: str, pattern: str) -> list[Path]:
    """The files of `shard-{000..099}.tar` or `*.parquet`."""
    if not _RANGE.search(pattern):
        return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207 (the pattern may be absolute)
    files = []
    for name in _expand_range(pattern):
        if not (found := [Path(name)] if Path(name).exists() else _shard_files(key, name)):
            raise InputError(f"{key}: {name} does not exist.")
        files += found
    return files


def is_hub_id(path: str) -> bool:
    has_file_suffix = suffix(path) in (".tar", ".parquet", ".txt", *tables.SUFFIXES)
    return bool(_HUB_ID.fullmatch(path)) and not has_file_suffix and not Path(path).parent.exists()


def _expand_range(pattern: str) -> list[str]:
    """The first `{000..123}` in it."""
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}" for number in numbers]


def _is_remote_folder(url: str) -> bool:
    return suffix(url) not in _REMOTE_SUFFIXES and not re.search(r"[*?[{]", url)


def _remote_shards(key: str, url: str, kinds: Sequence[tuple[str, ...]]) -> list[Shard]:
    """In the order that the same files have on a disk."""
    patterns = [_at_commit(key, url) if url.startswith("hf://datasets/") else url]
    while patterns and _RANGE.search(patterns[0]):
        patterns = [name for pattern in patterns for name in _expand_range(pattern)]
    shards = _shards_at_all(key, patterns)
    for kind in kinds:
        if found := [shard for shard in shards if suffix(shard.path) in kind]:
            return found
    for shard in (shard for shard in shards if shard.path.lower().endswith(tar.COMPRESSED)):
        raise tar.refuse_compressed(shard)
    others = f", only {some_of([posixpath.basename(shard.path) for shard in shards], 3)}" if shards else ""
    raise InputError(
        f"{key}: {url} has no {kinds[0][0]} or {kinds[1][0]} shards{others}. Other forms must be on a disk."
    )


def _at_commit(key: str, url: str) -> str:
    """A branch may move during the run."""
    from huggingface_hub import HfApi

    store: Any = open_url(key, url)[0]
    with store_errors(f"{key}: cannot read {url}", InputError):
        place = store.resolve_path(url)
        commit = HfApi().dataset_info(place.repo_id, revision=place.revision).sha
    return f"hf://datasets/{place.repo_id}@{commit}/{place.path_in_repo}"


def _shards_at_all(key: str, patterns: list[str]) -> list[Shard]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        # Alone and with few retries, so that a wrong address or key is refused once, and soon.
        first = _shards_at(key, patterns[0], patient=False) if patterns else []
        return first + [shard for found in pool.map(lambda url: _shards_at(key, url), patterns[1:]) for shard in found]


def _shards_at(key: str, url: str, *, patient: bool = True) -> list[Shard]:
    store, path = open_url(key, url, patient=patient)
    with store_errors(f"{key}: cannot read {url}", InputError):
        try:
            found = _entries(store, path, url)
        except FileNotFoundError as error:
            cause = str(error.__cause__ or error).rstrip(".")
            raise InputError(f"{key}: {url} does not exist{'' if cause in url else f': {cause}'}.") from None
    if not found:
        raise InputError(f"{key}: nothing is at {url}.")
    shards = []
    for name in sorted(found, key=lambda name: name.split("/")):
        if found[name].get("size") is None and suffix(name) in _REMOTE_SUFFIXES:
            raise InputError(f"{key}: the server does not say how large {name} is. {tar.NEEDS_OFFSETS}.")
        shards.append(Shard(store.unstrip_protocol(name), found[name]["size"] or 0, version_in(found[name])))
    return shards


def _entries(store: Any, path: str, url: str) -> dict[str, Any]:
    if not _is_remote_folder(url) and not re.search(r"[*?[]", url):
        return {path: store.info(path)}
    home = posixpath.dirname(re.split(r"[*?[]", path)[0]) if not _is_remote_folder(url) else path.rstrip("/")
    found = store.find(path, detail=True) if _is_remote_folder(url) else store.glob(path, detail=True)
    if not found:
        store.ls(home)  # searching hides the cause, such as a wrong bucket or key
    files = {
        name: info
        for name, info in found.items()
        if info["type"] == "file" and not any(map(is_litter, name.removeprefix(home).split("/")))
    }
    # A web page of links gives no sizes.
    unsized = [name for name, info in files.items() if info.get("size") is None and suffix(name) in _REMOTE_SUFFIXES]
    return files | {name: store.info(name) for name in unsized}


def _hub_shards(key: str, name: str, config: DataConfig, kinds: Sequence[tuple[str, ...]]) -> list[Shard]:
    """Those of `data.split`, at today's commit. None if the data set is in another form, and must be downloaded."""
    with datasets_library(f"{name}, which is not a folder here, from the Hugging Face Hub") as datasets:
        options = datasets.load_dataset_builder(name, config.subset).config
    files = list((options.data_files or {}).get(config.split, ()))
    is_filtered = any(getattr(options, option, None) for option in ("columns", "filters"))
    if is_filtered or tuple({suffix(file) for file in files}) not in kinds:
        return []
    if len(files) == 1 or not all(file.startswith("hf://") for file in files):
        return _shards_at_all(key, files)
    # One listing, since the hub limits the rate of requests.
    listed = {shard.path: shard for shard in _shards_at(key, _common_folder(files))}
    return [listed.get(file) or _shards_at(key, file)[0] for file in files]


def _common_folder(urls: list[str]) -> str:
    return posixpath.commonprefix([f"{posixpath.dirname(url)}/" for url in urls]).rpartition("/")[0]
