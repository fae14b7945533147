"""Reading a versioned JSON file whose fields a `TypedDict` lists. Pydantic checks them."""

import json
from collections import Counter
from collections.abc import Collection
from typing import Any

from pydantic import AfterValidator, ConfigDict, TypeAdapter, ValidationError

from shapewise.dialects.errors import ShapewiseError, unknown_name

MAX_BYTES = 32 << 20
EXACTLY = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)


def one_of(kind: str, names: Collection[str]) -> AfterValidator:
    def check(name: str) -> str:
        if name not in names:
            raise ValueError(unknown_name(kind, name, names))
        return name

    return AfterValidator(check)


def read_document(file: str, what: str, schema: Any, formats: Collection[int]) -> Any:
    """The file's fields. An error names the file and the place in it."""
    try:
        with open(file, "rb") as stream:
            data = stream.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ShapewiseError(f"a {what} is limited to {MAX_BYTES >> 20} MiB")
        fields = json.loads(data.decode(json.detect_encoding(data), "replace"), object_pairs_hook=_unique)
        # The version comes first: another format may have other fields.
        if (
            isinstance(fields, dict)
            and type(version := fields.get("format")) is int
            and version not in formats
        ):
            known = " and ".join(map(str, formats))
            raise ShapewiseError(f"the {what} has format {version}, but this shapewise reads {known}")
        return TypeAdapter(schema).validate_python(fields)
    except json.JSONDecodeError as error:
        raise ShapewiseError(f"not valid JSON: {error.msg}", f"{file}:{error.lineno}:{error.colno}") from None
    except ValidationError as error:
        message = _first_mistake(error)
    except (RecursionError, ValueError):
        message = f"not a {what}: it nests too deeply, or holds an enormous number"
    except OSError as error:
        message = f"cannot read the {what}: {error.strerror}"
    except ShapewiseError as error:
        message = error.message
    raise ShapewiseError(message, file)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        name, _ = Counter(name for name, _ in pairs).most_common(1)[0]
        raise ShapewiseError(f"field {name!r} is given twice")
    return fields


def _first_mistake(error: ValidationError) -> str:
    """A misspelt field is both unknown and missing, and is best told as one mistake."""
    mistakes = error.errors()
    first = next((m for m in mistakes if m["type"] == "extra_forbidden"), mistakes[0])
    *path, name = first["loc"] or ("",)
    missing = [str(m["loc"][-1]) for m in mistakes if m["type"] == "missing" and list(m["loc"][:-1]) == path]
    match first["type"]:
        case "extra_forbidden":
            message = unknown_name("field", name, missing) if missing else f"unknown field {name!r}"
        case "missing":
            message = f"field {name!r} is missing"
        case "value_error":
            message = str(first["ctx"]["error"])
            path += [name] * isinstance(name, int)
        case kind:
            wanted = _KINDS.get(kind) or first["msg"].removeprefix("Input should be ")
            subject = f"{name} must be" if name and isinstance(name, str) else "expected"
            message = f"{subject} {wanted}, not {json.dumps(first['input']):.40}"
            path += [name] * isinstance(name, int)
    places = [f"entry {part + 1}" if isinstance(part, int) else part for part in path]
    return ": ".join([*places, message])


_KINDS = {"int_type": "an integer", "bool_type": "true or false", "dict_type": "a JSON object"}
