"""Finds the shards that a URL or a hub id names."""

import posixpath
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from trainer.data.settings import DataConfig
from trainer.data.shards import Shard, version_in
from trainer.data.sources import tar
from trainer.data.sources.arrow import datasets_library
from trainer.data.sources.tree import is_litter, suffix
from trainer.errors import InputError, some_of
from trainer.storage.object_stores import open_url, store_errors

RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
SUFFIXES = (".tar", ".parquet")
_REQUESTS_AT_ONCE = 16


def expand_range(pattern: str) -> list[str]:
    """The first `{000..123}` in it."""
    if not (match := RANGE.search(pattern)):
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}" for number in numbers]


def is_folder(url: str) -> bool:
    return suffix(url) not in SUFFIXES and not re.search(r"[*?[{]", url)


def find_shards(key: str, url: str) -> list[Shard]:
    """In the order that the same files have on a disk."""
    patterns = [_at_commit(key, url) if url.startswith("hf://datasets/") else url]
    while patterns and RANGE.search(patterns[0]):
        patterns = [name for pattern in patterns for name in expand_range(pattern)]
    shards = _find_all(key, patterns)
    # img2dataset writes a Parquet file of metadata beside each tar file.
    kinds = [[shard for shard in shards if suffix(shard.path) == kind] for kind in SUFFIXES]
    if not any(kinds):
        for shard in (shard for shard in shards if shard.path.lower().endswith(tar.COMPRESSED)):
            raise tar.refuse_compressed(shard)
        found = f", only {some_of([posixpath.basename(shard.path) for shard in shards], 3)}" if shards else ""
        raise InputError(f"{key}: {url} has no .tar or .parquet shards{found}. Other forms must be on a disk.")
    return kinds[0] or kinds[1]


def _at_commit(key: str, url: str) -> str:
    """A branch may move during the run."""
    from huggingface_hub import HfApi

    store: Any = open_url(key, url)[0]
    with store_errors(f"{key}: cannot read {url}", InputError):
        place = store.resolve_path(url)
        commit = HfApi().dataset_info(place.repo_id, revision=place.revision).sha
    return f"hf://datasets/{place.repo_id}@{commit}/{place.path_in_repo}"


def _find_all(key: str, patterns: list[str]) -> list[Shard]:
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        # Alone and with few retries, so that a wrong address or key is refused once, and soon.
        first = _find(key, patterns[0], patient=False) if patterns else []
        return first + [shard for found in pool.map(lambda url: _find(key, url), patterns[1:]) for shard in found]


def _find(key: str, url: str, *, patient: bool = True) -> list[Shard]:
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
        if found[name].get("size") is None and suffix(name) in SUFFIXES:
            raise InputError(f"{key}: the server does not say how large {name} is. {tar.NEEDS_OFFSETS}.")
        shards.append(Shard(store.unstrip_protocol(name), found[name]["size"] or 0, version_in(found[name])))
    return shards


def _entries(store: Any, path: str, url: str) -> dict[str, Any]:
    if not is_folder(url) and not re.search(r"[*?[]", url):
        return {path: store.info(path)}
    home = posixpath.dirname(re.split(r"[*?[]", path)[0]) if not is_folder(url) else path.rstrip("/")
    found = store.find(path, detail=True) if is_folder(url) else store.glob(path, detail=True)
    if not found:
        store.ls(home)  # searching hides the cause, such as a wrong bucket or key
    files = {
        name: info
        for name, info in found.items()
        if info["type"] == "file" and not any(map(is_litter, name.removeprefix(home).split("/")))
    }
    # A web page of links gives no sizes.
    unsized = [name for name, info in files.items() if info.get("size") is None and suffix(name) in SUFFIXES]
    return files | {name: store.info(name) for name in unsized}


def hub_shards(key: str, name: str, config: DataConfig) -> list[Shard]:
    """Those of `data.split`, at today's commit. None if the data set is in another form, and must be downloaded."""
    with datasets_library(f"{name}, which is not a folder here, from the Hugging Face Hub") as datasets:
        options = datasets.load_dataset_builder(name, config.subset).config
    files = list((options.data_files or {}).get(config.split, ()))
    is_filtered = any(getattr(options, option, None) for option in ("columns", "filters"))
    if is_filtered or {suffix(file) for file in files} not in ({".tar"}, {".parquet"}):
        return []
    if len(files) == 1 or not all(file.startswith("hf://") for file in files):
        return _find_all(key, files)
    # One listing, since the hub limits the rate of requests.
    listed = {shard.path: shard for shard in _find(key, common_folder(files))}
    return [listed.get(file) or _find(key, file)[0] for file in files]


def common_folder(urls: list[str]) -> str:
    return posixpath.commonprefix([f"{posixpath.dirname(url)}/" for url in urls]).rpartition("/")[0]
