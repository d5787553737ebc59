"""Reads the rows of a Parquet or Arrow file as the records that JSON Lines would hold, a few at a time."""

from collections.abc import Callable, Iterator
from typing import IO, Any

from zerojax.data import files
from zerojax.data.columns import match_columns
from zerojax.data.remote import DataFile
from zerojax.errors import ConfigError

_ROWS = 64  # converted at a time, and few because each may be a book


def read_table(path: DataFile, text_field: str, advance: Callable[[int], None]) -> Iterator[tuple[str, dict[str, Any]]]:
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
            names, read_batches = (_open_parquet if is_parquet else _open_arrow)(file)
            columns = {field: names[index] for field, index in match_columns(names, text_field, path).items()}
            for batch in read_batches(list(columns.values())):
                for row in zip(*(batch.column(name).to_pylist() for name in columns.values()), strict=True):
                    values = (value.decode() if isinstance(value, bytes) else _as_json(value) for value in row)
                    yield f"{path}, row {count + 1}", dict(zip(columns, values, strict=True))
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


def _open_parquet(file: IO[bytes]) -> tuple[list[str], Callable[[list[str]], Iterator[Any]]]:
    """Returns the names of the columns, and a function that reads some of them in batches."""
    from pyarrow import parquet

    # Without a buffer, or with pre-buffering, pyarrow holds whole row groups in memory.
    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    return table.schema_arrow.names, lambda names: table.iter_batches(_ROWS, columns=names, use_threads=False)


def _open_arrow(file: IO[bytes]) -> tuple[list[str], Callable[[list[str]], Iterator[Any]]]:
    from pyarrow import ipc

    is_stream = file.read(6) != b"ARROW1"
    file.seek(0)
    table = (ipc.open_stream if is_stream else ipc.open_file)(file, options=ipc.IpcReadOptions(use_threads=False))

    def read_batches(names: list[str]) -> Iterator[Any]:
        for stored in table if is_stream else map(table.get_batch, range(table.num_record_batches)):
            batch = stored.select(names)
            batch.validate(full=True)  # pyarrow would follow a damaged file's offsets out of its buffers
            yield from (batch.slice(start, _ROWS) for start in range(0, len(batch), _ROWS))

    return table.schema.names, read_batches


def _as_json(value: Any) -> Any:
    """A struct has the fields of all the objects in its column, so those that are null are dropped again."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, dict):
        kept = "content" if "role" in value else None  # which is null in a message that only calls tools
        return {key: _as_json(item) for key, item in value.items() if item is not None or key == kept}
    if isinstance(value, list) and value and isinstance(value[0], tuple):  # a map
        return {str(key): _as_json(item) for key, item in value}
    return list(map(_as_json, value)) if isinstance(value, list) else str(value)
