"""Finds the files that a path, a URL or a hub id names, and tells which kind of source they are."""

import glob
import os
import posixpath
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from trainer.data import images, index_files, shapes
from trainer.data.records import Blank, GeneratedImage, Listing, Record
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard, version_in
from trainer.data.sources import arrow, folder, splits, tables, tar
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import CAPTION_SUFFIXES, Reserved, Tree, is_litter, parent_of, stem, suffix
from trainer.data.text import clean_captions, read_text
from trainer.errors import InputError, some_of, suggest
from trainer.storage.urls import is_url, open_url, store_errors

PREFIX = "shapes:"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_REMOTE_SUFFIXES = (".tar", ".parquet")
_REQUESTS_AT_ONCE = 16


@dataclass(frozen=True, slots=True)
class Drawing(GeneratedImage):
    shape: shapes.Shape | shapes.Clutter
    side: int
    outline: bool = False

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        image = self.shape.draw(self.side)
        return shapes.outline(image) if self.outline else image


def check_collection(path: str) -> str:
    name = path.removeprefix(PREFIX)
    if name not in shapes.COLLECTIONS:
        raise InputError(f"{path} does not exist. {suggest(name, shapes.COLLECTIONS)}")
    return name


def list_generated(path: str, side: int, *, as_pairs: bool) -> Listing:
    records = []
    for index, shape in enumerate(shapes.collection(check_collection(path))):
        drawings = Drawing(shape, side), Drawing(shape, side, outline=True)
        if as_pairs:
            larger, smaller = shapes.larger_and_smaller(shape, index)
            drawings = Drawing(larger, side), Drawing(smaller, side)
        info = tuple(drawing.info() for drawing in drawings)
        # Like the photos that DreamBooth is given, those of the subject have no captions.
        captions = () if path == f"{PREFIX}subject" else (shape.caption,)
        records.append(Record(f"{path}/{index}", drawings, captions, info=info))
    return Listing("generated", records)


def is_prompt_file(path: str) -> bool:
    return path.lower().endswith(".txt") and Path(path).expanduser().is_file()


def list_prompts(file: Path, config: DataConfig) -> Listing:
    listing = Listing("prompts")
    text = read_text(file, config)
    # Not `splitlines`, which also splits at characters that pasted text holds and editors show within a line.
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if captions := clean_captions([line], where := f"{file}, line {number}", config):
            listing.records.append(Blank(captions[0], config.trained_resolutions[0]).record(where))
    if not listing.records:
        raise InputError(f"{file} has no prompts.")
    return listing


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


def _is_hub_id(path: str) -> bool:
    has_file_suffix = suffix(path) in (".tar", ".parquet", ".txt", *tables.SUFFIXES)
    return bool(_HUB_ID.fullmatch(path)) and not has_file_suffix and not Path(path).parent.exists()


def check_path(key: str, path: str) -> None:
    """What can be said without listing anything."""
    local = Path(path).expanduser()
    if path.startswith(PREFIX):
        check_collection(path)
    elif path.startswith("pipe:") or (local.exists() and not (local.is_dir() or local.is_file())):
        raise InputError(f"{key}: {path} is a stream. {tar.NEEDS_OFFSETS}. Give the files, or their URL.")
    elif path.lower().endswith(tar.COMPRESSED):
        raise tar.refuse_compressed(path)
    elif not (is_url(path) or local.exists() or _is_hub_id(path) or _shard_files(key, str(local))):
        raise InputError(f"{key}: {path} does not exist.")


def named_shards(key: str, path: str, config: DataConfig) -> list[Shard]:
    """The files that a URL, a hub id or a pattern stands for today. None for any other path."""
    check_path(key, path)
    if is_url(path):
        return _remote_shards(key, path)
    if (local := Path(path).expanduser().absolute()).exists():
        return []
    if _is_hub_id(path):  # runs that were saved with all of it downloaded have these settings, and go on so
        return [] if (config.check, config.shuffle) == ("start", "global") else _hub_shards(key, path, config)
    return [Shard.on_disk(file) for file in _shard_files(key, str(local)) if file.exists()]


def index_source(
    key: str, path: str, config: DataConfig, reserved: Reserved, shards: Sequence[Shard], *, seeks_captions: bool
) -> Listing:
    """`shards` are its `named_shards`."""
    for side in (path, config.paired_path) if config.paired_path else ():
        if not Path(side).expanduser().is_dir():
            paired_key = "data.rejected_path" if config.pairs else "data.conditioning_path"
            raise InputError(f"{paired_key} pairs two folders, but {side} is not a folder.")
    if path.startswith(PREFIX):
        return list_generated(path, config.trained_resolutions[0], as_pairs=config.pairs)
    if shards and shards[0].is_remote:
        return _list_remote(path, shards, config)
    local = Path(path).expanduser().absolute()
    if local.is_dir():
        tree = Tree(local, reserved)
        listing = _list_folder(key, tree, config, seeks_captions=seeks_captions)
        for name, reason in tree.skipped.items():
            listing.left_out[f"folder(s) with {reason}"].append(name)
        return listing
    if is_prompt_file(path):
        return list_prompts(local, config)
    if not local.exists() and _is_hub_id(path):
        return arrow.list_hub(path, config)
    files = [local] if local.exists() else _shard_files(key, str(local))
    kinds = {suffix(file.name) for file in files}
    if kinds in ({".tar"}, {".parquet"}):
        home = Path(os.path.commonpath([file.parent for file in files]))
        names = [str(file.relative_to(home)) for file in files]
        return _list_shards(home, names, config, named_by_user=True)
    if len(files) == 1 and kinds <= set(tables.SUFFIXES):
        file = files[0]
        is_beside_images = file.parent.name.lower() == "annotations" and tables.is_annotation(file)
        tree = Tree(file.parent.parent if is_beside_images else file.parent, reserved)
        return folder.list_folder(tree, [str(file.relative_to(tree.root))], config, only_rows=True)
    hint = " Give the folder that holds it." if kinds <= images.SUFFIXES else ""
    raise InputError(f"{key}: {path} is not a folder, a metadata file, or .tar or .parquet shards.{hint}")


def _list_folder(key: str, tree: Tree, config: DataConfig, *, seeks_captions: bool) -> Listing:
    if {"dataset_dict.json", "dataset_info.json"} & set(tree.files) and tree.with_suffix(".arrow"):
        return arrow.list_saved(tree, config)
    metadata, in_parquet = folder.metadata_files(tree), folder.metadata_files(tree, ".parquet")
    found = tables.annotation_files(tree) if seeks_captions and not (metadata or _has_caption_files(tree)) else []
    chosen = splits.of_shards(found, config.split, tree.root, named_by_user=True)
    if len(chosen) == 1 and not config.paired_path:
        return folder.list_folder(tree, chosen, config, only_rows=True).reading(split=len(found) > 1)
    contents = [*tree.images, *metadata, *in_parquet]
    folders = SplitFolders(contents, config.split, tree.root)
    if home := _folder_of_split(contents, folders, config.split):
        listing = _list_files(key, Tree(tree.root / home, tree.reserved), config, None).reading(split=True)
        folders.keep(tree.images, listing)
    else:
        listing = _list_files(key, tree, config, folders)
    if len(chosen) > 1:
        listing.warnings.append(f"To take the captions from one of {some_of(chosen)}, point {key} at it")
    return listing


def _folder_of_split(contents: list[str], folders: SplitFolders, split: str) -> str | None:
    """A split that is one folder at the top is a data set of its own, whatever archives lie beside it."""
    if not folders:
        return split if contents and all(name.startswith(f"{split}/") for name in contents) else None
    homes = {folders.folder_of(name) for name in contents if not folders.excludes(name)}
    home = homes.pop() if len(homes) == 1 else None
    return home if home and "/" not in home else None


def _has_caption_files(tree: Tree) -> bool:
    described = {name.rpartition(".")[0] for name in tree.with_suffix(*CAPTION_SUFFIXES)}
    return bool(described) and any(name in described or stem(name) in described for name in tree.images)


def _list_files(key: str, tree: Tree, config: DataConfig, folders: SplitFolders | None) -> Listing:
    if compressed := [name for name in tree.files if name.lower().endswith(tar.COMPRESSED) and not tree.images]:
        raise tar.refuse_compressed(tree.root / compressed[0])
    metadata, shards, parquet = folder.metadata_files(tree), tree.with_suffix(".tar"), tree.with_suffix(".parquet")
    if shards and not tree.images:
        return _list_shards(tree.root, shards, config)
    if not metadata and (in_parquet := folder.metadata_files(tree, ".parquet")):
        return _list_shards(tree.root, in_parquet, config, named_by_user=not folders)
    if parquet and not metadata and not tree.images:
        return _list_shards(tree.root, parquet, config, tree=tree)
    # img2dataset writes a log and its statistics beside each shard's folder of images.
    beside = {name.removesuffix("_stats.json") for name in tree.with_suffix(".json") if name.endswith("_stats.json")}
    beside |= {home for home in set(map(parent_of, tree.images)) if home.rpartition("/")[2].isdigit()}
    if not metadata and (rivals := shards or [name for name in parquet if stem(name) not in beside]):
        first = tree.root / rivals[0]
        raise InputError(
            f"{key}: {tree.root} holds both images and {some_of(rivals, 2)}. Point it at a folder of only images, "
            f"or at the shards, as in '{first.parent}/*{first.suffix}'."
        )
    listing = folder.list_folder(tree, metadata, config, folders)
    if config.paired_path:
        folder.pair_conditioning(listing, tree, Tree(Path(config.paired_path).expanduser(), tree.reserved))
    return listing


def _list_shards(
    root: Path, names: list[str], config: DataConfig, *, tree: Tree | None = None, named_by_user: bool = False
) -> Listing:
    chosen = splits.of_shards(names, config.split, root, named_by_user=named_by_user)
    files = [root / name for name in chosen]
    for file in files:
        index_files.watch(file)
        if not file.is_file():
            raise InputError(f"{file} is not a regular file. {tar.NEEDS_OFFSETS}.")
    others = sorted(set(names) - set(chosen))
    return _list_split(
        list(map(Shard.on_disk, files)), str(tree.root if tree else files[0].parent), others, config, tree
    )


def _list_remote(path: str, shards: Sequence[Shard], config: DataConfig) -> Listing:
    """By the rules for the same files on a disk."""
    if not is_url(path):
        return _list_split(shards, path, [], config, is_one_split=True).reading(subset=True)
    is_folder, root = _is_remote_folder(path), _common_folder([shard.path for shard in shards])
    if is_folder and root.startswith(f"{path.rstrip('/')}/"):
        root = path.rstrip("/")
    by_name = {shard.path.removeprefix(f"{root}/"): shard for shard in shards}
    chosen = splits.of_shards(list(by_name), config.split, root, named_by_user=not is_folder)
    return _list_split([by_name[name] for name in chosen], root, sorted(by_name.keys() - chosen), config)


def _list_split(
    shards: Sequence[Shard],
    root: str,
    others: list[str],
    config: DataConfig,
    tree: Tree | None = None,
    *,
    is_one_split: bool = False,
) -> Listing:
    """`others` are the shards of the other splits."""
    is_one_split |= bool(others)
    if suffix(shards[0].path) != ".tar":
        listing = arrow.index_parquet(shards, root, config, tree, is_one_split=is_one_split)
    elif config.pairs:
        raise InputError(f"data.pairs reads two folders, a metadata file or Parquet, and not {shards[0]}.")
    else:
        listing = tar.index_shards(shards, config)
    listing.left_out[f"shard(s) {splits.reason(config.split)}"] += others
    return listing.reading(split=is_one_split)


def _expand_range(pattern: str) -> list[str]:
    """The first `{000..123}` in it."""
    if not (match := _RANGE.search(pattern)):
        return [pattern]
    numbers = range(int(match[1]), int(match[2]) + 1)
    return [f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}" for number in numbers]


def _is_remote_folder(url: str) -> bool:
    return suffix(url) not in _REMOTE_SUFFIXES and not re.search(r"[*?[{]", url)


def _remote_shards(key: str, url: str) -> list[Shard]:
    """In the order that the same files have on a disk."""
    patterns = [_at_commit(key, url) if url.startswith("hf://datasets/") else url]
    while patterns and _RANGE.search(patterns[0]):
        patterns = [name for pattern in patterns for name in _expand_range(pattern)]
    shards = _shards_at_all(key, patterns)
    # img2dataset writes a Parquet file of metadata beside each tar file.
    kinds = [[shard for shard in shards if suffix(shard.path) == kind] for kind in _REMOTE_SUFFIXES]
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


def _hub_shards(key: str, name: str, config: DataConfig) -> list[Shard]:
    """Those of `data.split`, at today's commit. None if the data set is in another form, and must be downloaded."""
    with arrow.datasets_library(f"{name}, which is not a folder here, from the Hugging Face Hub") as datasets:
        options = datasets.load_dataset_builder(name, config.subset).config
    files = list((options.data_files or {}).get(config.split, ()))
    is_filtered = any(getattr(options, option, None) for option in ("columns", "filters"))
    if is_filtered or {suffix(file) for file in files} not in ({".tar"}, {".parquet"}):
        return []
    if len(files) == 1 or not all(file.startswith("hf://") for file in files):
        return _shards_at_all(key, files)
    # One listing, since the hub limits the rate of requests.
    listed = {shard.path: shard for shard in _shards_at(key, _common_folder(files))}
    return [listed.get(file) or _shards_at(key, file)[0] for file in files]


def _common_folder(urls: list[str]) -> str:
    return posixpath.commonprefix([f"{posixpath.dirname(url)}/" for url in urls]).rpartition("/")[0]
