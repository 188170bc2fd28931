"""Tells which kind of source of images or prompts a path is, and lists it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from PIL import Image, ImageChops

from trainer.data import index_files, motions, shapes
from trainer.data.clips import Window
from trainer.data.columns import CAPTIONS, MEDIA, in_role, names_array
from trainer.data.listing import Layout, Listing, Request
from trainer.data.records import Blank, GeneratedImage
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.data.sources import arrow, folder, locate, splits, tables, tar
from trainer.data.sources.splits import SplitFolders
from trainer.data.sources.tree import CAPTION_SUFFIXES, Tree, media_suffixes, parent_of, stem, suffix
from trainer.data.text import clean_captions, lines_of, read_text
from trainer.errors import InputError, some_of
from trainer.storage.urls import is_url

_FRAMES_TO_CROSS = 32


@dataclass(frozen=True)
class Drawing(GeneratedImage):
    shape: shapes.Shape | shapes.Clutter | motions.MovingShape
    side: int
    outline: bool = False

    def decode(self, data: bytes, needed: tuple[int, int] | None = None) -> Image.Image:
        image = self.shape.draw(self.side)
        return shapes.outline(image) if self.outline else image

    def decode_window(self, data: bytes, window: Window, size: tuple[int, int]) -> Iterator[np.ndarray]:
        """A shape that has no motion of its own drifts to the right."""
        for frame in range(window.start, window.start + window.frames):
            if isinstance(self.shape, motions.MovingShape):
                image = replace(self, shape=self.shape.at(frame)).decode(data)
            else:
                image = ImageChops.offset(self.decode(data), frame * self.side // _FRAMES_TO_CROSS, 0)
            yield np.asarray(image.resize(size, Image.Resampling.LANCZOS)).transpose(2, 0, 1)


def _timing(config: DataConfig) -> dict[str, object]:
    """The media fields that make a generated image a clip of the longest length, if clips are read."""
    if not config.frames:
        return {}
    return {"frames": config.frame_counts[0], "seconds": config.frame_counts[0] / (config.fps or 1)}


def _table_of(names: list[str], captions: Sequence[tuple[str, ...]], **media: list[dict[str, object]]) -> pa.Table:
    columns = {"name": names_array(names), "captions": pa.array(captions, CAPTIONS)}
    for role, cells in media.items():
        columns |= in_role(role, {field: pa.array([cell[field] for cell in cells], MEDIA[field]) for field in cells[0]})
    return pa.table(columns)


def _list_generated(path: str, config: DataConfig, limit: int | None) -> Listing:
    locate.check_path("data.path", path)
    layout, side = Layout("generated"), config.trained_resolutions[0]
    name, firsts, seconds = path.removeprefix(locate.GENERATED), [], []
    drawn = (motions.collection(name) if name in motions.COLLECTIONS else shapes.collection(name))[:limit]
    for index, shape in enumerate(drawn):
        first, second = shapes.larger_and_smaller(shape, index) if config.pairs else (shape, shape)
        firsts.append(layout.add(Drawing(first, side)) | _timing(config))
        seconds.append(layout.add(Drawing(second, side, outline=not config.pairs)) | _timing(config))
    # Like the photos that DreamBooth is given, those of the subject have no captions.
    captions = [() if path.endswith(":subject") else (shape.caption,) for shape in drawn]
    names = [f"{path}/{index}" for index in range(len(drawn))]
    return Listing("generated", layout, _table_of(names, captions, image=firsts, second=seconds))


def _list_prompts(file: Path, config: DataConfig) -> Listing:
    lines = enumerate(lines_of(read_text(file, config)), 1)
    rows = {
        f"line {at}": found for at, line in lines if (found := clean_captions([line], f"{file}, line {at}", config))
    }
    if not rows:
        raise InputError(f"{file} has no prompts.")
    cells = [Blank(prompt, config.trained_resolutions[0]).facts() | _timing(config) for [prompt] in rows.values()]
    table = _table_of(list(rows), list(rows.values()), image=cells)
    layout = Layout("prompts", shards=[(str(file), 0, "")], blocks=[(0, 0)])
    return Listing("prompts", layout, table, config.is_checked_late(len(table)))


def list_source(request: Request, shards: Sequence[Shard]) -> Listing:
    """`shards` are its `locate.named_shards`."""
    key, path, config = request.source.key, request.source.path, request.config
    for side in (path, config.paired_path) if config.paired_path else ():
        if not Path(side).expanduser().is_dir():
            paired_key = "data.rejected_path" if config.pairs else "data.conditioning_path"
            raise InputError(f"{paired_key} pairs two folders, but {side} is not a folder.")
    if path.startswith(locate.GENERATED):
        return _list_generated(path, config, request.source.limit)
    local = Path(path).expanduser().absolute()
    if local.is_dir():
        tree = Tree(local, request.reserved, is_nested=request.source.is_nested, with_clips=bool(config.frames))
        listing = _list_folder(tree, request)
        for name, reason in tree.skipped.items():
            listing.left_out[f"folder(s) with {reason}"].append(name)
        return listing
    if local.is_file() and suffix(path) == ".txt":
        if request.needs.pixels:
            raise InputError(f"{key}: {path} holds only text, and this experiment trains on images.")
        return _list_prompts(local, config)
    if not local.exists() and not is_url(path) and locate.is_hub_id(path):
        if not shards:
            return arrow.list_hub(path, request)
        return _list_split(shards, path, [], request, is_one_split=True).reading(subset=True)
    index_files.watch(local)
    shards = shards or [Shard.on_disk(local)]
    kinds = {suffix(shard.path) for shard in shards}
    if kinds in ({".tar"}, {".parquet"}):
        root, is_folder = locate.root_of(path, shards)
        return _list_shards(root, shards, request, named_by_user=not is_folder)
    if len(shards) == 1 and kinds <= set(tables.SUFFIXES):
        file = Path(shards[0].path)
        is_beside_images = file.parent.name.lower() == "annotations" and tables.is_annotation(file)
        home = file.parent.parent if is_beside_images else file.parent
        tree = Tree(home, request.reserved, with_clips=bool(config.frames))
        return folder.list_folder(tree, [str(file.relative_to(tree.root))], config, only_rows=True)
    hint = " Give the folder that holds it." if kinds <= media_suffixes(with_clips=True) else ""
    raise InputError(f"{key}: {path} is not a folder, a metadata file, or .tar or .parquet shards.{hint}")


def _list_folder(tree: Tree, request: Request) -> Listing:
    source, config = request.source, request.config
    if source.is_subset:
        metadata, suffixes = [source.metadata] if source.metadata else [], source.caption_suffixes or CAPTION_SUFFIXES
        return folder.list_folder(tree, metadata, config, only_rows=bool(metadata), caption_suffixes=suffixes)
    if {"dataset_dict.json", "dataset_info.json"} & set(tree.files) and tree.with_suffix(".arrow"):
        return arrow.list_saved(tree.root, request)
    metadata, in_parquet = folder.metadata_files(tree), folder.metadata_files(tree, ".parquet")
    seeks_captions = request.needs.captions and source.caption is None and not (metadata or _has_caption_files(tree))
    found = tables.annotation_files(tree) if seeks_captions else []
    chosen = splits.of_shards(found, config.split, tree.root, named_by_user=True)
    if len(chosen) == 1 and not config.paired_path:
        return folder.list_folder(tree, chosen, config, only_rows=True).reading(split=len(found) > 1)
    contents = [*tree.images, *metadata, *in_parquet]
    folders = SplitFolders(contents, config.split, tree.root)
    if home := _folder_of_split(contents, folders, config.split):
        listing = _list_files(tree.another(tree.root / home), request, None).reading(split=True)
        folders.keep(tree.images, listing)
    else:
        listing = _list_files(tree, request, folders)
    if len(chosen) > 1:
        listing.warnings.append(f"To take the captions from one of {some_of(chosen)}, point {source.key} at it")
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


def _list_files(tree: Tree, request: Request, folders: SplitFolders | None) -> Listing:
    if compressed := [name for name in tree.files if name.lower().endswith(tar.COMPRESSED) and not tree.images]:
        raise tar.refuse_compressed(tree.root / compressed[0])
    metadata, shards, parquet = folder.metadata_files(tree), tree.with_suffix(".tar"), tree.with_suffix(".parquet")
    if shards and not tree.images:
        return _list_shards(str(tree.root), _on_disk(tree, shards), request)
    if not metadata and (in_parquet := folder.metadata_files(tree, ".parquet")):
        return _list_shards(str(tree.root), _on_disk(tree, in_parquet), request, named_by_user=not folders)
    if parquet and not metadata and not tree.images:
        return _list_shards(str(tree.root), _on_disk(tree, parquet), request)
    # img2dataset writes a log and its statistics beside each shard's folder of images.
    beside = {name.removesuffix("_stats.json") for name in tree.with_suffix(".json") if name.endswith("_stats.json")}
    beside |= {home for home in set(map(parent_of, tree.images)) if home.rpartition("/")[2].isdigit()}
    if not metadata and (rivals := shards or [name for name in parquet if stem(name) not in beside]):
        first = tree.root / rivals[0]
        raise InputError(
            f"{request.source.key}: {tree.root} holds both images and {some_of(rivals, 2)}. Point it at a folder of "
            f"only images, or at the shards, as in '{first.parent}/*{first.suffix}'."
        )
    return folder.list_folder(tree, metadata, request.config, folders)


def _on_disk(tree: Tree, names: list[str]) -> list[Shard]:
    for file in (tree.root / name for name in names):
        index_files.watch(file)
        if not file.is_file():
            raise InputError(f"{file} is not a regular file. {tar.NEEDS_OFFSETS}.")
    return [Shard.on_disk(tree.root / name) for name in names]


def _list_shards(root: str, shards: Sequence[Shard], request: Request, *, named_by_user: bool = False) -> Listing:
    by_name = {shard.path.removeprefix(f"{root}/"): shard for shard in shards}
    chosen = splits.of_shards(list(by_name), request.config.split, root, named_by_user=named_by_user)
    if stem(chosen[0].rpartition("/")[2]).lower() == "metadata":  # its paths start at its own folder
        root = parent_of(by_name[chosen[0]].path)
    return _list_split([by_name[name] for name in chosen], root, sorted(by_name.keys() - chosen), request)


def _list_split(
    shards: Sequence[Shard], root: str, others: list[str], request: Request, *, is_one_split: bool = False
) -> Listing:
    """`others` are the shards of the other splits."""
    is_one_split |= bool(others)
    if suffix(shards[0].path) != ".tar":
        listing = arrow.list_parquet(shards, root, request, is_one_split=is_one_split)
    elif request.config.pairs:
        raise InputError(f"data.pairs reads two folders, a metadata file or Parquet, and not {shards[0]}.")
    else:
        listing = tar.index_shards(shards, request)
    listing.left_out[f"shard(s) {splits.reason(request.config.split)}"] += others
    return listing.reading(split=is_one_split)
