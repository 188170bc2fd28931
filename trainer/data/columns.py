"""The Arrow columns of an index.

While a source is listed, each field of a media column is a column of its own, such as `image.digest`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

ROLES = ("image", "second", "mask")
"""The media columns of a source of images. The second image is the conditioning one, or the rejected one of a pair."""
CAPTIONS = pa.large_list(pa.large_string())
MEDIA = {
    # Where it is: in a file of its own, in the index, in a stretch of a tar file, or in a block of a table.
    "file": pa.large_binary(),
    "data": pa.large_binary(),
    "offset": pa.int64(),
    "size": pa.int64(),
    "column": pa.int8(),
    "index": pa.int32(),
    # What is known of it. The digest is null where a row has none.
    "digest": pa.binary(16),
    "width": pa.int32(),
    "height": pa.int32(),
    "brightest": pa.int16(),
    # Of a clip. An animation that is read as an image has no seconds, and more than one frame.
    "frames": pa.int32(),
    "seconds": pa.float64(),
    "fault": pa.large_string(),
}
"""The fields of a media column. It has only those that it needs."""


def in_role(role: object, fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{role}.{name}": values for name, values in fields.items()}


def fields_of(role: object, table: pa.Table) -> dict[str, pa.ChunkedArray]:
    prefix = f"{role}."
    return {name.removeprefix(prefix): table[name] for name in table.column_names if name.startswith(prefix)}


def as_dict(table: pa.Table) -> dict[str, Any]:
    return dict(zip(table.column_names, table.columns, strict=True))


def concatenated(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="permissive")


def is_valid(table: pa.Table, *names: str) -> np.ndarray:
    """Whether each row has a value in any of these columns, which need not exist."""
    found = np.zeros(len(table), bool)
    for name in set(names) & set(table.column_names):
        found |= table[name].is_valid().to_numpy()
    return found


def keys_of(digests: pa.ChunkedArray) -> np.ndarray:
    """The first 64 bits of each."""
    halves = (np.frombuffer(part.buffers()[1], np.uint64)[2 * part.offset :: 2][: len(part)] for part in digests.chunks)
    return np.concatenate([np.zeros(0, np.uint64), *halves])


def packed(table: pa.Table) -> pa.Table:
    """With the fields of each media column as one struct."""
    columns = {name: table[name] for name in table.column_names if "." not in name}
    for role in ROLES:
        if fields := fields_of(role, table):
            columns[role] = pc.make_struct(*fields.values(), field_names=list(fields))
    return pa.table(columns)


def content_digests(table: pa.Table) -> dict[str, str]:
    """Of what is trained on, by what a message calls it."""
    parts = {"image.digest": "images", "second.digest": "second images", "mask.digest": "masks"}
    parts |= {"captions": "captions", "repeats": "repeats", "digest": "conversations"}
    return {part: _digest_of(table[name]) for name, part in parts.items() if name in table.column_names}


def _digest_of(column: pa.ChunkedArray) -> str:
    """Of the values, and not of how Arrow happens to hold them."""
    counts, lengths, values = (xxhash.xxh3_128() for _ in range(3))
    for part in column.chunks:
        if pa.types.is_large_list(part.type):
            counts.update(pc.list_value_length(part).to_numpy())
            part = part.flatten()
        if pa.types.is_integer(part.type):
            values.update(part.to_numpy())
        elif len(part):
            part = part.cast(pa.large_binary()).fill_null(b"")
            offsets = np.frombuffer(part.buffers()[1], np.int64)[part.offset :][: len(part) + 1]
            lengths.update(np.diff(offsets).data)
            values.update(memoryview(part.buffers()[2] or b"")[offsets[0] : offsets[-1]])
    return xxhash.xxh3_128_hexdigest(counts.digest() + lengths.digest() + values.digest())


def names_array(names: Sequence[str | None]) -> pa.Array:
    """As bytes, since the name of a file need not be UTF-8. They sort as the text does."""
    try:
        return pa.array(names, pa.large_binary())
    except UnicodeError:
        return pa.array([name and name.encode(errors="surrogatepass") for name in names], pa.large_binary())


def text_of(name: bytes | None) -> str:
    return (name or b"").decode(errors="surrogatepass")


def texts_of(names: Any) -> list[str]:
    return list(map(text_of, names.to_numpy(zero_copy_only=False)))


def folders_of(names: pa.ChunkedArray) -> pa.DictionaryArray:
    """Each name up to its last slash."""
    if not pc.any(pc.match_substring(names, "/")).as_py():
        return pa.DictionaryArray.from_arrays(np.zeros(len(names), np.int32), names_array([""]))
    return pc.replace_substring_regex(names, "[^/]+$", "").combine_chunks().dictionary_encode()


def by_file_name(table: pa.Table, names: pa.ChunkedArray) -> pa.Table:
    """One order for every format. Some keep only the last part of a path, so that part decides first."""
    keys = {"whole": names}
    if pc.any(pc.match_substring(names, "/")).as_py():
        keys = {"last": pc.replace_substring_regex(names, "(?s)^.*/", ""), **keys}
    first = next(iter(keys.values()))
    if pc.all(pc.less(first[:-1], first[1:]), min_count=0).as_py():
        return table
    return table.take(pc.sort_indices(pa.table(keys), [(name, "ascending") for name in keys]))
