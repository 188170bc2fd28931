"""Tells from a path which kind of source it is."""

import glob
import os
import re
from pathlib import Path

from trainer.config.schema import DataConfig
from trainer.data import images
from trainer.data.memo import Memo
from trainer.data.records import Listing
from trainer.data.sources import annotations, arrow, folder, generated, prompts, splits, tables, tar
from trainer.data.sources.own_folders import Reserved
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import CAPTION_SUFFIXES, Tree, stem, suffix
from trainer.errors import InputError, some_of

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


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
    has_file_suffix = suffix(path) in (".tar", ".parquet", ".txt", *tables.SUFFIXES)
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


def list_source(
    key: str,
    path: str,
    config: DataConfig,
    memo: Memo,
    reserved: Reserved | None = None,
    *,
    seeks_captions: bool = True,
) -> Listing:
    check_path(key, path)
    if config.paired_path and not Path(path).expanduser().is_dir():
        raise InputError(
            f"data.{'rejected' if config.pairs else 'conditioning'}_path pairs two folders, but {path} is not a folder."
        )
    if path.startswith(generated.PREFIX):
        return generated.list_generated(path, config.trained_resolutions[0], as_pairs=config.pairs)
    local = Path(path).expanduser().absolute()
    if local.is_dir():
        tree = Tree(local, reserved)
        listing = _list_folder(key, tree, config, memo, seeks_captions=seeks_captions)
        for name, reason in tree.skipped.items():
            listing.left_out[f"folder(s) with {reason}"].append(name)
        return listing
    if prompts.is_prompt_file(path):
        return prompts.list_prompts(local, config)
    if not local.exists() and _is_hub_id(path):
        return arrow.list_hub(path, config)
    files = [local] if local.exists() else _shard_files(key, str(local))
    kinds = {suffix(file.name) for file in files}
    if kinds in ({".tar"}, {".parquet"}):
        home = Path(os.path.commonpath([file.parent for file in files]))
        names = [str(file.relative_to(home)) for file in files]
        return _list_shards(home, names, config, memo, named_by_user=True)
    if len(files) == 1 and kinds <= set(tables.SUFFIXES):
        file = files[0]
        is_beside_images = file.parent.name.lower() == "annotations" and annotations.is_annotation(file)
        tree = Tree(file.parent.parent if is_beside_images else file.parent, reserved)
        return folder.list_folder(tree, [str(file.relative_to(tree.root))], config, only_rows=True)
    hint = " Give the folder that holds it." if kinds <= images.SUFFIXES else ""
    raise InputError(f"{key}: {path} is not a folder, a metadata file, or .tar or .parquet shards.{hint}")


def _list_folder(key: str, tree: Tree, config: DataConfig, memo: Memo, *, seeks_captions: bool) -> Listing:
    if {"dataset_dict.json", "dataset_info.json"} & set(tree.files) and tree.with_suffix(".arrow"):
        return arrow.list_saved(tree, config)
    metadata, in_parquet = folder.metadata_files(tree), folder.metadata_files(tree, ".parquet")
    found = annotations.find_files(tree) if seeks_captions and not (metadata or _has_caption_files(tree)) else []
    chosen = splits.of_shards(found, config.split, tree.root, named_by_user=True)
    if len(chosen) == 1 and not config.paired_path:
        return folder.list_folder(tree, chosen, config, only_rows=True).reading(split=len(found) > 1)
    contents = [*tree.images, *metadata, *in_parquet]
    folders = SplitFolders(contents, config.split, tree.root)
    if home := _folder_of_split(contents, folders, config.split):
        listing = _list_files(key, Tree(tree.root / home, tree.reserved), config, memo, None).reading(split=True)
        folders.keep(tree.images, listing)
    else:
        listing = _list_files(key, tree, config, memo, folders)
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
    return not {*map(stem, tree.with_suffix(*CAPTION_SUFFIXES))}.isdisjoint([*tree.images, *map(stem, tree.images)])


def _list_files(key: str, tree: Tree, config: DataConfig, memo: Memo, folders: SplitFolders | None) -> Listing:
    if compressed := [name for name in tree.files if name.lower().endswith(tar.COMPRESSED) and not tree.images]:
        raise tar.refuse_compressed(tree.root / compressed[0])
    metadata, shards, parquet = folder.metadata_files(tree), tree.with_suffix(".tar"), tree.with_suffix(".parquet")
    if shards and not tree.images:
        return _list_shards(tree.root, shards, config, memo)
    if not metadata and (in_parquet := folder.metadata_files(tree, ".parquet")):
        return _list_shards(tree.root, in_parquet, config, memo, named_by_user=not folders)
    if parquet and not metadata and not tree.images:
        return _list_shards(tree.root, parquet, config, memo, tree=tree)
    # img2dataset writes a log and its statistics beside each shard's folder of images.
    beside = {name.removesuffix("_stats.json") for name in tree.with_suffix(".json") if name.endswith("_stats.json")}
    beside |= {home for name in tree.images if (home := name.rpartition("/")[0]).rpartition("/")[2].isdigit()}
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
    root: Path,
    names: list[str],
    config: DataConfig,
    memo: Memo,
    *,
    tree: Tree | None = None,
    named_by_user: bool = False,
) -> Listing:
    chosen = splits.of_shards(names, config.split, root, named_by_user=named_by_user)
    files = [root / name for name in chosen]
    if irregular := [file for file in files if not file.is_file()]:
        raise InputError(f"{irregular[0]} is not a regular file. {tar.NEEDS_OFFSETS}.")
    is_split = len(chosen) < len(names)
    if suffix(chosen[0]) == ".tar" and config.pairs:
        raise InputError(f"data.pairs reads two folders, a metadata file or Parquet, and not {files[0]}.")
    if suffix(chosen[0]) == ".tar":
        listing = tar.list_shards(files, config, memo)
    else:
        listing = arrow.list_parquet(files, tree or Tree(files[0].parent), config, is_one_split=is_split)
    listing.left_out[f"shard(s) {splits.reason(config.split)}"] += sorted(set(names) - set(chosen))
    return listing.reading(split=is_split)
