"""Reads the rows of a Parquet or Arrow file as the records that JSON Lines would hold, a few at a time."""

import json
from collections.abc import Callable, Iterator
from typing import IO, Any

from zerojax.data import files
from zerojax.data.columns import Fields
from zerojax.data.records import check_characters
from zerojax.data.remote import DataFile
from zerojax.errors import ConfigError

_ROWS = 64  # converted at a time, and few because each may be a book


def read_table(path: DataFile, fields: Fields, advance: Callable[[int], None]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each record, after its place in the file as a message would give it."""
    import pyarrow

    is_parquet, count, position = files.suffix(path) in files.PARQUET_SUFFIXES, 0, 0
    try:
        with files.open_bytes(path) as (stream, file):
            if stream is not file:
                raise ConfigError(f"{path} is compressed as a whole, so its rows cannot be reached; decompress it")
            if file.read(24) == b"version https://git-lfs.":
                raise ConfigError(f"{path} is only a Git LFS pointer to the data; run `git lfs pull`")
            file.seek(0)
            schema, read_batches = (_open_parquet if is_parquet else _open_arrow)(file)
            columns = {
                field: schema.field(index)
                for field, index in fields.match_columns(schema.names, path).items()
                if field in fields.known or _may_be_prose(schema, index)
            }
            names, kinds = zip(*((column.name, column.type) for column in columns.values()), strict=True)
            for batch in read_batches(list(names)):
                for row in zip(*(batch.column(name).to_pylist() for name in names), strict=True):
                    place = f"{path}, row {count + 1}"
                    try:
                        record = dict(zip(columns, map(_as_json, row, kinds), strict=True))
                    except ConfigError as error:
                        raise ConfigError(f"{place}: {error}") from None
                    yield place, record
                    count += 1
                advance(max(0, file.tell() - position))
                position = max(position, file.tell())
    except ConfigError:
        raise
    except (*files.READ_ERRORS, pyarrow.ArrowException, ValueError) as error:
        place = f", after row {count}" if count else ""
        raise ConfigError(
            f"cannot read {path} as {'Parquet' if is_parquet else 'Arrow'}{place}: {str(error).strip().rstrip('.')}; "
            "replace the file"
        ) from None


def _open_parquet(file: IO[bytes]) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    """Returns the schema, and a function that reads some columns in batches."""
    from pyarrow import parquet

    # Without a buffer, or with pre-buffering, pyarrow holds whole row groups in memory.
    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False, arrow_extensions_enabled=True)
    return table.schema_arrow, lambda names: table.iter_batches(_ROWS, columns=names, use_threads=False)


def _open_arrow(file: IO[bytes]) -> tuple[Any, Callable[[list[str]], Iterator[Any]]]:
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    table = (ipc.open_stream if is_stream else ipc.open_file)(file, options=ipc.IpcReadOptions(use_threads=False))

    def read_batches(names: list[str]) -> Iterator[Any]:
        for stored in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
            batch = stored.select(names)
            batch.validate(full=True)  # pyarrow would follow a damaged file's offsets out of its buffers
            yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))

    return table.schema, read_batches


def _may_be_prose(schema: Any, index: int) -> bool:
    """Such a column is looked at even if it is no field of a record, so that a warning can name it."""
    import pyarrow

    column = schema.field(index)
    is_text = getattr(column.type, "value_type", column.type) in (pyarrow.string(), pyarrow.large_string())
    return is_text and schema.names.count(column.name) == 1


def _as_json(value: Any, kind: Any) -> Any:
    """Converts what `to_pylist` gave for a value of the Arrow type `kind`."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return _decoded(value)
    if hasattr(kind, "storage_type"):
        return _as_json(value, kind.storage_type)
    if hasattr(kind, "index_type"):  # a dictionary
        return _as_json(value, kind.value_type)
    if hasattr(kind, "item_type"):  # a map
        return {str(key): _as_json(item, kind.item_type) for key, item in value}
    if isinstance(value, list):
        return [_as_json(item, kind.value_type) for item in value]
    if isinstance(value, dict):
        # A struct has the fields of all the objects in its column, so those that are null are dropped again.
        kept = "content" if "role" in value else None  # which is null in a message that only calls tools
        return {k: _as_json(item, kind.field(k).type) for k, item in value.items() if item is not None or k == kept}
    if isinstance(value, bytes):
        return value.decode()
    return value if isinstance(value, str | int | float) else str(value)


def _decoded(source: str) -> Any:
    try:
        value = json.loads(source)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", "it is nested too deeply")
        raise ConfigError(f"a value of Arrow's JSON type is not valid JSON ({cause}); write the table again") from None
    check_characters(value, source)
    return value
