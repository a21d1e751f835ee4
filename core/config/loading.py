"""Reads a TOML file into a model, and turns each mistake in it into a key and a remedy."""

import difflib
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedledger.errors import BadInput

Model = TypeVar("Model", bound=BaseModel)


def read_settings(path: Path, model: type[Model]) -> Model:
    """Reads a TOML file into a model, or raises `BadInput` with a remedy."""
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; `fedledger init DIR` writes a config") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text; save it again with the encoding UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise BadInput(
            f"{path} is not valid TOML: {error}; use plain spaces and straight quotes, and single quotes for a path "
            "with backslashes"
        ) from None
    return check_settings(table, model, path.name)


def check_settings(table: dict[str, Any], model: type[Model], where: str) -> Model:
    """Validates a table, or raises `BadInput` with a line for each mistake. `where` starts each line."""
    try:
        return model.model_validate(table)
    except ValidationError as error:
        lines = (f"{where}: {_explain(model, detail)}" for detail in error.errors())
        raise BadInput("\n".join(lines)) from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns the remedy for an unknown word: the nearest choice, or all of them."""
    known = sorted(choices)
    close = difflib.get_close_matches(word, known, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"use one of: {', '.join(known)}" if known else "remove it"


def _explain(model: type[BaseModel], detail: ErrorDetails) -> str:
    key = ".".join(map(str, detail["loc"]))
    cause = detail["msg"].removeprefix("Value error, ")
    if not key:
        return cause
    section, remedy = model, None
    for part in detail["loc"]:
        if isinstance(part, str) and part in section.model_fields:
            field = section.model_fields[part]
            section, remedy = _model_in(field.annotation) or section, field.description
    if detail["type"] == "extra_forbidden":
        name = str(detail["loc"][-1])
        return f"{key}: unknown key; {_home(model, name) or suggestion(name, section.model_fields)}"
    if detail["type"] == "missing":
        return f"{key}: missing; {remedy}"
    if detail["type"] == "value_error":
        return f"{key}: {cause}; {remedy}"
    return f"{key}: {detail['input']!r} is not allowed; {remedy}"


def _home(model: type[BaseModel], name: str) -> str | None:
    """Where a key belongs, if it is real but sits under the wrong table."""
    if name in model.model_fields:
        return "move it above the first [table]"
    for table, field in model.model_fields.items():
        section = _model_in(field.annotation)
        if section and name in section.model_fields:
            return f"move it under [{table}]"
    return None


def _model_in(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
