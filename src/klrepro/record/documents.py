"""The JSON that records are made of. A damaged file is named, with the place."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from klrepro.record import FORMAT
from klrepro.util.errors import InputError
from klrepro.util.files import read_json

_Document = TypeVar("_Document", bound=BaseModel)


def read_document(path: Path, schema: type[_Document]) -> _Document:
    values = read_json(path)
    if values.get("format") != FORMAT:
        raise InputError(f"{path} has format {values.get('format')!r}, and this klrepro reads format {FORMAT}.")
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, problem['loc']))}: {problem['msg']}.") from None


def parse_lines(path: Path, lines: Sequence[bytes]) -> list[dict[str, Any]]:
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows.append(json.loads(line))
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number} is damaged: {error}.") from None
        if not isinstance(rows[-1], dict):
            raise InputError(f"{path}, line {number} is damaged: it is not an object.")
    return rows
