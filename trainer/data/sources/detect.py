"""Tells from a path which kind of source it is."""

import glob
import posixpath
import re
from pathlib import Path

from trainer.config.schema import DataConfig
from trainer.data import images
from trainer.data.memo import Memo
from trainer.data.records import Listing
from trainer.data.sources import arrow, folder, generated, tables, tar
from trainer.data.sources.tree import Tree, suffix
from trainer.errors import InputError, some_of, suggest

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_SPLITS = {"train", "test", "validation", "val", "valid", "dev", "eval"}


def _shard_files(key: str, pattern: str) -> list[Path]:
    """The files of `shard-{000..099}.tar` or `*.parquet`."""
    if not (match := _RANGE.search(pattern)):
        return sorted(map(Path, glob.glob(pattern)))  # noqa: PTH207 (the pattern may be absolute)
    files = []
    for number in range(int(match[1]), int(match[2]) + 1):
        name = f"{pattern[: match.start()]}{number:0{len(match[1])}d}{pattern[match.end() :]}"
        if not (found := [Path(name)] if Path(name).exists() else _shard_files(key, name)):
            raise InputError(f"{key}: {name} does not exist.")
        files += found
    return files


def _is_hub_id(path: str) -> bool:
    has_file_suffix = suffix(path) in (".tar", ".parquet", *tables.SUFFIXES)
    return bool(_HUB_ID.fullmatch(path)) and not has_file_suffix and not Path(path).parent.exists()


def check_path(key: str, path: str) -> None:
    """What can be said without listing anything."""
    local = Path(path).expanduser()
    if path.startswith(generated.PREFIX):
        generated.check_collection(path)
    elif "://" in path or path.startswith("pipe:") or (local.exists() and not (local.is_dir() or local.is_file())):
        raise InputError(f"{key}: {path} is a stream. {tar.NEEDS_OFFSETS}. Download the files first.")
    elif path.lower().endswith(tar.COMPRESSED):
        raise tar.refuse_compressed(path)
    elif not (local.exists() or _is_hub_id(path) or _shard_files(key, str(local))):
        raise InputError(f"{key}: {path} does not exist.")


def list_source(key: str, path: str, config: DataConfig, memo: Memo) -> Listing:
    check_path(key, path)
    if config.conditioning_path and not Path(path).expanduser().is_dir():
        raise InputError(f"data.conditioning_path pairs two folders, but {path} is not a folder.")
    if path.startswith(generated.PREFIX):
        return generated.list_generated(path, config.resolution)
    local = Path(path).expanduser().absolute()
    if local.is_dir():
        return _list_folder(key, local, config, memo)
    if not local.exists() and _is_hub_id(path):
        return arrow.list_hub(path, config)
    files = [local] if local.exists() else _shard_files(key, str(local))
    kinds = {suffix(file.name) for file in files}
    if kinds == {".tar"}:
        return tar.list_shards(files, config, memo)
    if kinds == {".parquet"}:
        return arrow.list_parquet(files, Tree(files[0].parent), config)
    if len(files) == 1 and kinds <= set(tables.SUFFIXES):
        return folder.list_folder(Tree(files[0].parent), [files[0].name], config)
    hint = " Give the folder that holds it." if kinds <= images.SUFFIXES else ""
    raise InputError(f"{key}: {path} is not a folder, a metadata file, or .tar or .parquet shards.{hint}")


def _list_folder(key: str, root: Path, config: DataConfig, memo: Memo) -> Listing:
    tree = Tree(root)
    if {"dataset_dict.json", "dataset_info.json"} & set(tree.files) and tree.with_suffix(".arrow"):
        return arrow.list_saved(tree, config)
    metadata = folder.metadata_files(tree)
    tops = {name.split("/")[0] for name in (*tree.images, *metadata)}
    if tops and tops <= _SPLITS | {config.split} and (len(tops) > 1 or config.split in tops):
        if config.split not in tops:
            raise InputError(f"data.split: {root} has no split '{config.split}'. {suggest(config.split, tops)}")
        return _list_folder(key, root / config.split, config, memo).reading(split=True)
    if compressed := [name for name in tree.files if name.lower().endswith(tar.COMPRESSED) and not tree.images]:
        raise tar.refuse_compressed(root / compressed[0])
    shards, parquet = (_of_split(tree.with_suffix(kind), root, config) for kind in (".tar", ".parquet"))
    is_split = len(shards + parquet) < len(tree.with_suffix(".tar", ".parquet"))
    listed_in_parquet = [file for file in parquet if file.stem == "metadata"]
    if shards and not tree.images:  # img2dataset writes a Parquet file of statistics beside each shard
        return tar.list_shards(shards, config, memo).reading(split=is_split)
    if parquet and not metadata and (listed_in_parquet or not tree.images):
        files = listed_in_parquet or parquet
        return arrow.list_parquet(files, Tree(files[0].parent) if listed_in_parquet else tree, config).reading(
            split=is_split
        )
    if (shards or parquet) and not metadata:
        raise InputError(
            f"{key}: {root} holds both images and {some_of([file.name for file in shards or parquet], 2)}. "
            f"Point it at a folder of only images, or at the shards, as in '{(shards or parquet)[0].parent}/"
            f"*{(shards or parquet)[0].suffix}'."
        )
    listing = folder.list_folder(tree, metadata, config)
    if config.conditioning_path:
        folder.pair_conditioning(listing, tree, Tree(Path(config.conditioning_path).expanduser()))
    return listing


def _of_split(names: list[str], root: Path, config: DataConfig) -> list[Path]:
    """Shards such as `train-00000.parquet` and `test-00000.parquet` belong to one split each."""
    splits = {
        name: set(re.split(r"[/_.-]", posixpath.splitext(name)[0])) & (_SPLITS | {config.split}) for name in names
    }
    if any(splits.values()) and not any(config.split in found for found in splits.values()):
        known = set().union(*splits.values())
        raise InputError(f"data.split: {root} has no split '{config.split}'. {suggest(config.split, known)}")
    return [root / name for name, found in splits.items() if not found or config.split in found]
