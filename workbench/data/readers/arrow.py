"""Parquet, and the Arrow files of a saved `datasets` folder."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO, Any

from workbench.data import records
from workbench.data.readers.unpacking import UnpackLimit
from workbench.data.records import Record, record
from workbench.data.rows import Problem
from workbench.errors import InputError

MAX_ROW_GROUP = 4 * 2**30  # bytes, unpacked
_COUNTED_FIRST = 32 * 2**20  # bytes; a larger file is counted as it is read, since it may come over the network
_ALLOWANCE = 16  # times the usual one: a table stores the system prompt that all its rows share only once


def read_parquet(stream: IO[bytes], limit: UnpackLimit, name_classes: bool) -> Iterator[Record | Problem]:
    import pyarrow.parquet

    limit = replace(limit, share=limit.share * _ALLOWANCE)
    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    groups = [file.metadata.row_group(index) for index in range(file.num_row_groups)]
    chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
    limit.check(sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks))
    if any(group.total_byte_size > MAX_ROW_GROUP for group in groups):
        what = f"a row group unpacks to more than the limit of {MAX_ROW_GROUP >> 30} GiB"
        raise InputError(limit.name, what, "Write the file with smaller row groups.")
    if limit.packed <= _COUNTED_FIRST:
        # Left as a dictionary, a value that stands in a million rows takes memory once.
        folded = list({chunk.path_in_schema for chunk in chunks if chunk.has_dictionary_page})
        counted = pyarrow.parquet.ParquetFile(stream, metadata=file.metadata, read_dictionary=folded)
        tables = (counted.read_row_group(index, use_threads=False) for index in range(len(groups)))
        limit.check(sum(_batch_size(batch) for table in tables for batch in table.to_batches()))
    return _records(file.iter_batches(batch_size=64, use_threads=False), file.schema_arrow, limit, name_classes)


def read_arrow(
    stream: IO[bytes], limit: UnpackLimit, name_classes: bool, has_footer: bool
) -> Iterator[Record | Problem]:
    import pyarrow.ipc

    limit = replace(limit, share=limit.share * _ALLOWANCE)
    file = pyarrow.ipc.open_file(stream) if has_footer else pyarrow.ipc.open_stream(stream)
    batches = map(file.get_batch, range(file.num_record_batches)) if has_footer else file
    return _records(batches, file.schema, limit, name_classes)


def _records(batches: Iterable[Any], schema: Any, limit: UnpackLimit, name_classes: bool) -> Iterator[Record | Problem]:
    classes = _class_names(schema) if name_classes else {}
    number = unpacked = 0
    for batch in batches:
        size = _batch_size(batch)
        unpacked += size
        limit.check(unpacked)
        for piece in [batch] if size <= records.MAX_ROW else (batch.slice(row, 1) for row in range(len(batch))):
            too_large = piece is not batch and _batch_size(piece) > records.MAX_ROW
            for row in [{}] if too_large else piece.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                where = f"{limit.name}, record {number}"
                row |= {column: names.get(row.get(column)) for column, names in classes.items()}
                # One schema for all rows gives every object the keys of all the others, as nulls.
                yield records.too_large().at(where) if too_large else record(row, where, drop_nulls=True)


def _class_names(schema: Any) -> dict[str, dict[Any, str]]:
    """`datasets` stores a class as its number, and the classes' names beside the table. -1 is no class."""
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features") or {}
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if column in schema.names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _batch_size(batch: Any) -> int:
    return sum(map(_unfolded_size, batch.columns))


def _unfolded_size(array: Any) -> int:
    """The bytes of an array once each reference to a dictionary has become a copy."""
    import pyarrow
    import pyarrow.compute

    if isinstance(array, pyarrow.DictionaryArray):
        if array.dictionary.type not in ("string", "large_string", "binary", "large_binary"):
            return array.nbytes
        lengths = pyarrow.compute.binary_length(array.dictionary).take(array.indices)
        return pyarrow.compute.sum(lengths).as_py() or 0
    if isinstance(array, pyarrow.StructArray):
        return sum(map(_unfolded_size, array.flatten()))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):  # a map is a list of pairs
        start, end = array.offsets[0].as_py(), array.offsets[-1].as_py()
        return _unfolded_size(array.values.slice(start, end - start))
    return max(array.nbytes, len(array))
