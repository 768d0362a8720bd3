"""Parquet, and the Arrow files of a saved `datasets` folder."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from workbench.data.records import Record, record
from workbench.data.rows import Problem
from workbench.errors import InputError

MAX_ROW_GROUP = 4 * 2**30  # bytes, unpacked


def read_parquet(stream: IO[bytes], name: str) -> Iterator[Record | Problem]:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
    if any(file.metadata.row_group(index).total_byte_size > MAX_ROW_GROUP for index in range(file.num_row_groups)):
        what = f"a row group unpacks to more than the limit of {MAX_ROW_GROUP >> 30} GiB"
        raise InputError(name, what, "Write the file with smaller row groups.")
    return _records(file.iter_batches(batch_size=64, use_threads=False), name)


def read_arrow(stream: IO[bytes], name: str, has_footer: bool) -> Iterator[Record | Problem]:
    import pyarrow.ipc

    if not has_footer:
        return _records(pyarrow.ipc.open_stream(stream), name)
    file = pyarrow.ipc.open_file(stream)
    return _records(map(file.get_batch, range(file.num_record_batches)), name)


def _records(batches: Iterable[Any], name: str) -> Iterator[Record | Problem]:
    rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
    for number, row in enumerate(rows, 1):
        # One schema for all rows gives every object the keys of all the others, as nulls.
        yield record(row, f"{name}, record {number}", drop_nulls=True)
