"""Reads a user's table of rows from JSON, JSONL, CSV or parquet, gzipped or not. The content decides which."""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from klrepro.errors import InputError, brief
from klrepro.files import decode_text

MAX_BYTES = 500_000_000

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30

IsHeader = Callable[[Collection[str]], bool]


@dataclass(frozen=True)
class Row:
    place: str
    values: dict[str, Any]
    """By column name, in lower case and with underscores for spaces."""
    dot_may_group: bool = False
    """In a file with semicolons, 1.234 may be over a thousand."""


def read_bytes(path: Path) -> bytes:
    """Unpacks gzip. A file is refused as soon as it is known to be too large."""
    try:
        _check_size(path, path.stat().st_size)
        with path.open("rb") as file:
            content = (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(MAX_BYTES + 1)
    except (gzip.BadGzipFile, zlib.error, EOFError) as error:
        raise InputError(f"{path} is a damaged gzip file ({brief(error)}).") from None
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}.") from None
    _check_size(path, len(content))
    return content


def read_rows(path: Path, is_header: IsHeader, columns_wanted: str) -> Iterator[Row]:
    content = read_bytes(path)
    if content.startswith(b"PAR1"):
        return _parquet_rows(path, content)
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook or an archive. Save the sheet as CSV.")
    text = decode_text(content, path).replace("\r\n", "\n").replace("\r", "\n")
    is_json = {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes)) or text.lstrip()[:1] in ("{", "[", "")
    return _json_rows(path, text) if is_json else _csv_rows(path, text, is_header, columns_wanted)


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} holds more than {MAX_BYTES // 10**6} MB, which is the limit. Split it.")


def _name(column: Any) -> str:
    return "_".join(str(column).lower().replace("-", " ").split())


def _row(place: str, pairs: Any, dot_may_group: bool = False) -> Row:
    values: dict[str, Any] = {}
    for column, value in pairs:
        if (name := _name(column)) and values.setdefault(name, value) != value and value == value:  # NaN differs
            raise InputError(f"{place}: two columns are named '{name}', and they differ.")
    return Row(place, values, dot_may_group)


def _json_rows(path: Path, text: str) -> Iterator[Row]:
    documents = list(_json_documents(path, text))
    for line, document in documents:
        items = _listed_rows(document) if len(documents) == 1 else None
        places = [(f"{path}, item {number}", item) for number, item in enumerate(items or [], 1)]
        for place, item in [(f"{path}, line {line}", document)] if items is None else places:
            if not isinstance(item, dict):
                raise InputError(f"{place}: expected a JSON object, and found {json.dumps(item)[:40]}.")
            yield _row(place, item.items())


def _json_documents(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """One after another, however they are spread over lines."""
    line, position = 1, 0

    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(values := dict(pairs)) < len(pairs):
            _row(f"{path}, line {line}", pairs)
        return values

    decoder = json.JSONDecoder(object_pairs_hook=once_each)
    while position < len(text):
        end = position + 1
        if text[position] not in " \t\n\ufeff":  # files that were joined keep their byte-order marks
            try:
                document, end = decoder.raw_decode(text, position)
            except json.JSONDecodeError as error:
                # A line that is cut short is noticed only at the start of the next.
                place = line if error.lineno == line + 1 and error.colno == 1 else error.lineno
                raise InputError(f"{path}, line {place}: not valid JSON ({error.msg.removesuffix(' at')}).") from None
            except (ValueError, RecursionError) as error:
                raise InputError(f"{path}, line {line}: not valid JSON ({brief(error)}).") from None
            yield line, document
        line, position = line + text.count("\n", position, end), end


def _listed_rows(document: Any) -> list[Any] | None:
    """The rows of a file that is one document: a list, an object around one list, or pandas' columns."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1 and all(_name(key) not in ("output", "resps") for key in document):
        return lists[0]
    columns = [list(value.values()) if isinstance(value, dict) else value for value in document.values()]
    if len(columns) > 1 and all(isinstance(column, list) and len(column) == len(columns[0]) for column in columns):
        return [dict(zip(document, values, strict=True)) for values in zip(*columns, strict=True)]
    return None


def _csv_rows(path: Path, text: str, is_header: IsHeader, columns_wanted: str) -> Iterator[Row]:
    csv.field_size_limit(MAX_BYTES)
    lines = io.StringIO(text, newline="\n")
    skipped, delimiter, header = _find_header(path, lines, is_header, columns_wanted)
    spaced = all(name.startswith(" ") for name in header[1:])  # typed by hand, as "id, output, gold"
    reader = csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=spaced)
    named = max(place for place, name in enumerate(header, 1) if name.strip())
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(
                f"{place}: not valid CSV ({error}). Look for a quote that is not doubled or closed."
            ) from None
        if cells is None:
            return
        if not "".join(cells).strip() or cells == header:
            continue
        if len(cells) < named or "".join(cells[named:]).strip():
            raise InputError(
                f"{place}: {len(cells)} cells, where the header has {named}. Text with {delimiter!r} or a line break "
                "needs double quotes."
            )
        yield _row(place, zip(header, cells, strict=False), dot_may_group=delimiter == ";")


def _find_header(path: Path, lines: io.StringIO, is_header: IsHeader, wanted: str) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(lines, _MAX_TITLE_ROWS), 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter), [])
            cells = [cell.replace('"', "") for cell in cells]
            if is_header([_name(cell) for cell in cells]):
                return number, delimiter, cells
    raise InputError(f"{path}, line 1: no header with {wanted} is here or in the next {_MAX_TITLE_ROWS - 1} lines.")


def _parquet_rows(path: Path, content: bytes) -> Iterator[Row]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    number = size = 0
    try:
        file = pq.ParquetFile(io.BytesIO(content))
        _check_size(path, sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups)))
        for batch in file.iter_batches(256):
            _check_size(path, size := size + batch.nbytes)  # repeated values are stored only once
            for values in batch.to_pylist():
                yield _row(f"{path}, row {(number := number + 1)}", values.items())
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a readable parquet file ({brief(error)})") from None
