"""Lists conversations or prompts, from JSON files, tables or generated shapes: each as its text and its images."""

import base64
import functools
import json
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128_digest

from trainer.data import blocks, index_files, shapes
from trainer.data.columns import MEDIA, as_dict, concatenated, names_array, text_of, texts_of
from trainer.data.examination import Examiner, with_facts_of_files
from trainer.data.index_files import Notes, Scan
from trainer.data.listing import Layout, Listing, Needs, Request
from trainer.data.processes import map_in_processes
from trainer.data.records import BadRow
from trainer.data.settings import DataConfig
from trainer.data.shards import Shard
from trainer.data.sources import detect, locate, splits, table_files, tables
from trainer.data.sources.messages import IMAGE_COLUMNS, JSON, check_prompt_row, parse_row
from trainer.data.sources.tree import Tree, suffix
from trainer.data.text import decode_text, lines_of
from trainer.errors import InputError, printable, some_of
from trainer.storage.urls import is_url

_SHAPE_SIDE = 64
_ROWS_A_JOB = 5000
_SHOWN_FAULTS = 10
_IMAGES = pa.large_list(pa.struct(MEDIA))
_SCHEMA = pa.schema(
    {"name": pa.large_binary(), "text": pa.large_binary(), "form": pa.large_binary(), "images": _IMAGES}
)
"""`text` has the messages, the answers and the template's options, and `form` the rest of a `ParsedRow`, as JSON.

Of a prompt, they are the row and the names of its columns.
"""
_PLAIN_JSON = json.JSONDecoder(strict=False)
_encode = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=str).encode


class _Line(str):
    """Of JSON Lines, which is yet to be decoded."""

    __slots__ = ()


class _Held(dict[str, Any]):
    """The media fields of an image that the source holds itself. No row's own text can pass for one."""


@dataclass(frozen=True)
class _Parser:
    needs: Needs
    examiner: Examiner

    def parse(self, rows: Iterable[tuple[str, Any]]) -> Scan:
        """Each row comes after its place in its file."""
        parsed, faults = [], []
        for where, row in rows:
            try:
                value = self._decoded(row) if isinstance(row, _Line) else row
                parsed.append((where, *(self._prompt if self.needs.unit == "prompt" else self._conversation)(value)))
            except BadRow as error:
                faults.append(f"{where}: {error}")
        columns = list(zip(*parsed, strict=True)) or [[]] * len(_SCHEMA)
        return pa.table(columns, _SCHEMA), {"faults": faults}

    @property
    def _decoder(self) -> json.JSONDecoder:
        return _PLAIN_JSON if self.needs.unit == "prompt" else JSON

    def _decoded(self, line: str) -> Any:
        try:
            return self._decoder.decode(line.lstrip("\ufeff"))
        except (ValueError, RecursionError) as error:
            raise BadRow(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})") from None

    def _conversation(self, row: Any) -> tuple[bytes, bytes, list[dict[str, Any]]]:
        chat = parse_row(row, self.needs.ignored_fields)
        text = _encode([chat.messages, chat.answers, chat.options]).encode(errors="surrogatepass")
        return text, _form(chat.plain, chat.developer, tuple(chat.unread)), list(map(self._cell, chat.images))

    def _prompt(self, row: Any) -> tuple[bytes, bytes, list[dict[str, Any]]]:
        check_prompt_row(row)
        given = {"prompt": None} | {name: row[name] for name in sorted(row) if row[name] is not None}
        return _encode(given).encode(errors="surrogatepass"), _form(*row), []

    def _cell(self, cell: Any) -> dict[str, Any]:
        """From a path, a `file:` or `data:` URL, or the `bytes` and `path` that `datasets` writes."""
        if isinstance(cell, _Held):
            return cell
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path") or cell
        if isinstance(cell, str) and cell.startswith("data:"):
            try:
                cell = base64.b64decode(cell.partition(";base64,")[2])
            except ValueError:
                raise BadRow("its image's data: URL is not base64") from None
        if isinstance(cell, bytes):
            return {"data": cell, **self.examiner.facts(cell)}
        if not (isinstance(cell, str) and cell):
            raise BadRow(f"an image must be a path or an image's bytes, not {str(cell)[:60]!r}")
        return {"file": cell.removeprefix("file://").encode(errors="surrogatepass")}

    def of_json(self, shard: Shard, config: DataConfig) -> Scan:
        text = decode_text(shard.content(), shard, config.encoding)
        is_plain = suffix(shard.path) == ".txt"
        lines, content = (lines_of(text), None) if is_plain else tables.split_json(text, shard, self._decoder)
        is_one_row = not isinstance(content, list) or (
            self.needs.unit != "prompt" and any(map(_is_message, content[:1]))
        )
        rows: Any = lines or ([content] if is_one_row else content)
        del text

        def part(first: int) -> Scan:
            own = enumerate(rows[first : first + _ROWS_A_JOB], first + 1)
            if not lines:
                return self.parse((f"row {number}", row) for number, row in own)
            read = (lambda line: {"prompt": " ".join(line.split())}) if is_plain else _Line
            return self.parse((f"line {number}", read(line)) for number, line in own if line.strip())

        parts = map_in_processes(part, range(0, max(1, len(rows)), _ROWS_A_JOB))
        faults = [fault for _, notes in parts for fault in notes["faults"]]
        return concatenated(table for table, _ in parts), {"faults": faults}

    def image_columns(self, schema: pa.Schema) -> list[str]:
        return [name for name in IMAGE_COLUMNS if name in schema.names and self.needs.unit == "conversation"]

    def __call__(self, batch: pa.RecordBatch, media: list[dict[str, pa.Array]], first_row: int) -> Scan:
        """Some rows of a table."""
        names = self.image_columns(batch.schema)
        others = batch.drop_columns(names)
        kind = pa.struct(others.schema)
        rows = [_as_written(row, kind) for row in others.to_pylist()] or [{} for _ in range(len(batch))]
        for name, fields in zip(names, media, strict=True):
            is_list = blocks.is_list(batch[name].type)
            owners = pc.list_parent_indices(batch[name]).to_pylist() if is_list else range(len(batch))
            for owner, cell in zip(owners, pa.table(fields).to_pylist(), strict=True):
                image = _Held(cell) if cell["digest"] else text_of(cell["path"])
                if image or is_list or batch[name][owner].as_py():  # an image that is neither makes a bad row
                    rows[owner].setdefault(name, []).append(image)
        return self.parse((f"row {number}", row) for number, row in enumerate(rows, first_row + 1))


@functools.lru_cache(maxsize=1024)
def _form(*parts: Any) -> bytes:
    return json.dumps(parts).encode()


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and ({"role", "content"} <= value.keys() or {"from", "value"} <= value.keys())


def _as_written(value: Any, kind: pa.DataType) -> Any:
    """Arrow gives each object the keys of all others, such as the arguments of every other tool."""
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and blocks.is_list(kind):
        return [_as_written(item, kind.value_type) for item in value]
    return json.loads(value) if isinstance(kind, pa.JsonType) and value else value


def list_rows(request: Request, shards: Sequence[Shard]) -> Listing:
    config, path, unit = request.config, request.source.path, request.needs.unit
    if path.startswith(locate.GENERATED):
        listing, faults = _generated(path, request)
    else:
        listing, files = _find(request, shards)
        # Only a scan tells how many rows there are, so few rows are scanned again, and their images decoded.
        listing.is_late = config.check != "start"
        faults = _scan(listing, files, request)
        total = sum(listing.layout.block_sizes)
        if listing.is_late and not config.is_checked_late(len(listing.table) + len(faults), total):
            listing.is_late = False
            faults = _scan(listing, files, request)
    listing.warnings += report_faults([*faults, *_check_images(listing, request)], unit, config)
    found = f"{len(listing.table)} {unit}(s) in {path} ({listing.kind})"
    late = ", checked against the model as they are read" * listing.is_late
    if unit == "prompt":
        prompts = (_encode(json.loads(text.as_py())["prompt"]) for text in listing.table["text"])
        keys = pa.array((xxh3_128_digest(each.encode(errors="surrogatepass")) for each in prompts), MEDIA["digest"])
        listing.table, listing.summary = listing.table.append_column("prompt_digest", keys), [found + late]
        return listing
    counts = pc.list_value_length(listing.table["images"]).to_numpy()
    listing.summary = [f"{found}: {(counts == 0).sum()} with no image, {(counts > 1).sum()} with several{late}"]
    return listing


def report_faults(faults: list[str], unit: str, config: DataConfig) -> list[str]:
    shown = [*faults[:_SHOWN_FAULTS], *[f"and {len(faults) - _SHOWN_FAULTS} more"] * (len(faults) > _SHOWN_FAULTS)]
    listed = "\n  ".join([f"{len(faults)} {unit}(s) cannot be used:", *shown])
    if faults and not config.skip_unreadable:
        raise InputError(f"{listed}\nMend them, or leave them out with data.skip_unreadable=true.")
    return [f"{listed}\nThey are left out"] if faults else []


def _generated(path: str, request: Request) -> tuple[Listing, list[str]]:
    layout, rows = Layout("generated", path), []
    name = path.removeprefix(locate.GENERATED)
    if request.needs.unit == "prompt":
        rows = shapes.prompts(name)
    for messages, shown in shapes.chats(name) if not rows else ():
        cells = [_Held(layout.add(detect.Drawing(shape, _SHAPE_SIDE))) for shape in shown]
        rows.append({"messages": messages, "images": cells})
    parser = _Parser(request.needs, request.examiner("image", is_late=False))
    table, notes = parser.parse((f"{path}/{number}", row) for number, row in enumerate(rows))
    return Listing("generated", layout, table), notes["faults"]


def _find(request: Request, shards: Sequence[Shard]) -> tuple[Listing, Sequence[Shard]]:
    """A listing with no rows yet, and its files."""
    key, path, config = request.source.key, request.source.path, request.config
    local = Path(path).expanduser().absolute()
    if (local / "dataset_dict.json").is_file() or (local / "state.json").is_file():
        index_files.watch(local)
        shards, has_splits = table_files.saved_shards(local, config)
        return Listing("Arrow data set", Layout("arrow", str(local))).reading(split=has_splits), shards
    if not local.exists() and locate.is_hub_id(path):
        layout = Layout("parquet" if shards else "arrow")
        listing = Listing("hub data set", layout).reading(split=True, subset=True)
        return listing, shards or table_files.downloaded_shards(path, config)
    shards = shards or list(_local_shards(local))
    root, is_folder = locate.root_of(path, shards)
    by_name = {shard.path.removeprefix(f"{root}/"): shard for shard in shards}
    chosen = splits.of_shards(list(by_name), config.split, root, named_by_user=not is_folder)
    texts = (".json", ".jsonl", *[".txt"] * (request.needs.unit == "prompt"))
    kinds = {"json" if suffix(name) in texts else suffix(name)[1:] for name in chosen}
    # Several JSON files in a folder may be anything, unless their names say which split they are of.
    is_unclear = is_folder and kinds == {"json"} and len(chosen) > 1 and not splits.are_named(chosen)
    if is_unclear or kinds not in ({"json"}, {"parquet"}):
        found = f" It has {some_of(chosen, 3)}. To read several, give a pattern such as '*.jsonl'." * is_unclear
        raise InputError(f"{key}: {path} must be {', '.join(texts)} or Parquet files of {request.needs.unit}s.{found}")
    kind = suffix(chosen[0])[1:].upper() if kinds == {"json"} else f"{len(chosen)} Parquet file(s)"
    listing = Listing(kind, Layout(kinds.pop(), root)).reading(split=len(chosen) < len(by_name))
    return listing, [by_name[name] for name in chosen]


def _local_shards(path: Path) -> Iterator[Shard]:
    files = [path]
    if path.is_dir():
        for folder in (path, *path.glob("*/")):
            index_files.watch(folder)
        files = [*path.glob("*.parquet"), *path.glob("*/*.parquet")] or [
            *path.glob("[!.]*.json"),
            *path.glob("[!.]*.jsonl"),
        ]
    for file in sorted(files):
        index_files.watch(file)
        yield Shard.on_disk(file)


def _scan(listing: Listing, shards: Sequence[Shard], request: Request) -> list[str]:
    """Gives the listing its rows, and returns the faults of the others."""
    layout, config = listing.layout, request.config
    parser = _Parser(request.needs, request.examiner("image", is_late=listing.is_late))
    notes: Sequence[Sequence[Notes]]
    if layout.form == "json":
        jobs = [functools.partial(parser.of_json, shard) for shard in shards]
        scans = index_files.scan_shards(shards, jobs, (parser, config.encoding), config)
        layout.shards, layout.blocks = list(map(astuple, shards)), [(number, 0) for number in range(len(shards))]
        numbers = np.repeat(np.arange(len(shards), dtype=np.int32), [len(part) for part, _ in scans])
        listing.table = concatenated(part for part, _ in scans).append_column("block", pa.array(numbers))
        notes = [[own] for _, own in scans]
    else:
        files = table_files.TableFiles(shards, layout.form, layout.root, parser.image_columns)
        work = table_files.Pass(None, [parser.examiner] * len(files.layout.columns), parser)
        listing.layout, (listing.table, notes) = files.layout, files.scan(work, config)
    return [f"{shard}, {fault}" for shard, own in zip(shards, notes, strict=True) for n in own for fault in n["faults"]]


def _check_images(listing: Listing, request: Request) -> list[str]:
    """Finds and examines the files that rows name, takes out the rows with a bad image, and digests the others."""
    lists = listing.table["images"].combine_chunks()
    fields = as_dict(pa.Table.from_struct_array(lists.flatten()))
    written = fields["file"].combine_chunks().dictionary_encode()
    files, faults = _find_files(texts_of(written.dictionary), listing.layout.root, request)
    fields["file"] = names_array(files).take(written.indices)
    fields["fault"] = pc.coalesce(fields["fault"], pa.array(faults, MEDIA["fault"]).take(written.indices))
    examiner = request.examiner("image", is_late=listing.is_late)
    cells = pa.table(
        with_facts_of_files(fields, listing.layout.root, request.column_name("images"), examiner, request.config)
    )
    owners, bad = pc.list_parent_indices(lists).to_numpy(), {}
    for at in np.flatnonzero(cells["fault"].is_valid().to_numpy()).tolist():
        file, fault = text_of(cells["file"][at].as_py()), cells["fault"][at].as_py()
        is_found = cells["digest"][at].is_valid
        bad[owners[at]] = f"{listing.name_at(owners[at])}: " + (
            f"{file or 'its image'} ({fault})" if is_found else fault
        )
    cells = cells.select([name for name in MEDIA if name == "digest" or cells[name].null_count < len(cells)])
    images = pa.StructArray.from_arrays([each.combine_chunks() for each in cells.columns], cells.column_names)
    table = as_dict(listing.table) | {"images": pa.LargeListArray.from_arrays(lists.offsets, images)}
    listing.table = pa.table(table | {"digest": _digests(listing.table["text"], cells["digest"], lists.offsets)})
    if bad:
        listing.table = listing.table.filter(~np.isin(np.arange(len(lists)), list(bad)))
    return list(bad.values())


def _digests(texts: pa.ChunkedArray, images: pa.ChunkedArray, offsets: pa.Array) -> pa.Array:
    joined, ends = b"".join(images.fill_null(bytes(16)).to_numpy()), (offsets.to_numpy() * 16).tolist()
    rows = (text for start in range(0, len(texts), _ROWS_A_JOB) for text in texts[start:][:_ROWS_A_JOB].to_numpy())
    return pa.array(
        (xxh3_128_digest(text + joined[ends[at] : ends[at + 1]]) for at, text in enumerate(rows)), MEDIA["digest"]
    )


def _find_files(written: list[str], root: str, request: Request) -> tuple[list[str | None], list[str | None]]:
    """For each path, its file or its fault. LLaVA's paths start at a folder that the file does not name."""
    tree = Tree(Path(root), request.reserved) if written and root and not is_url(root) else None
    home = tables.image_folder(tree, posixpath.basename(request.source.path), written) if tree else ""
    files: list[str | None] = [None] * len(written)
    faults = list(files)
    for at, path in enumerate(written):
        try:
            if tree:
                files[at] = tree.find(path, home, "its image", follow_links=request.config.follow_links)
            else:
                files[at] = locate.below_url(root, path)
            faults[at] = None if files[at] else printable(f"its image {path[:200]} is not there")
        except InputError as error:
            faults[at] = str(error)
    return files, faults
