"""The base of every part of a task, and validation errors a person can act on."""

import json
from collections.abc import Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator

from disco_py.errors import DiscoError, suggest

S = TypeVar("S", bound=BaseModel)


class Section(BaseModel):
    """Frozen and strict, so that a value means the same in JSON, msgpack, Python and JavaScript."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        strict=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        defer_build=True,
    )
    # JavaScript's msgpack drops a leading byte order mark from a long string, so none is kept.
    _drop_marks = field_validator("*", mode="before")(
        lambda value: value.lstrip("\ufeff") if isinstance(value, str) else value
    )


def validate(model: type[S], value: object, where: str) -> S:
    """Build `model` from decoded JSON or msgpack, or raise an error naming each bad field."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        problems = [_describe(model, problem) for problem in error.errors()[:10]]
        raise DiscoError("\n".join(f"{where}: {problem}" for problem in problems)) from None


def _describe(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    location = problem["loc"]
    field = ".".join(map(str, location))
    given = json.dumps(problem["input"], ensure_ascii=False, default=repr)[:80]
    match problem["type"]:
        case "extra_forbidden":
            return f'unknown field "{field}". {_suggest_field(model, location)}'
        case "missing":
            return f'the field "{field}" is required.'
        case "literal_error":
            choices = [
                c.strip("'") for c in problem["ctx"]["expected"].replace(" or ", ", ").split(", ")
            ]
            return f"{field} cannot be {given}. {suggest(str(problem['input']), choices)}"
        case "value_error":
            return f"{field}: {problem['ctx']['error']}" if field else str(problem["ctx"]["error"])
        case "model_type":
            return f"{field or 'it'} should be an object, not {given}."
        case _:
            return f"{field}: {problem['msg'].removeprefix('Input ')}, not {given}."


def _suggest_field(model: type[BaseModel], location: tuple[str | int, ...]) -> str:
    *parents, name = map(str, location)
    # A field in the wrong section is as common as a misspelt one.
    for key in model.model_fields:
        if (other := _section(model, key)) and name in other.model_fields:
            return f'Did you mean "{key}.{name}"?'
    for parent in parents:
        model = _section(model, parent) or model
    return suggest(name, [info.alias or key for key, info in model.model_fields.items()])


def _section(model: type[BaseModel], key: str) -> type[BaseModel] | None:
    annotation = model.model_fields[key].annotation if key in model.model_fields else None
    for candidate in (annotation, *get_args(annotation)):
        if isinstance(candidate, type) and issubclass(candidate, BaseModel):
            return candidate
    return None
