"""Typed access to the fields of parsed JSON. A wrong type raises ValueError and names the field."""

import reprlib
from typing import Any

import numpy as np

from la3d.utils.arrays import Array

Record = dict[str, Any]
NUMBER_TYPES = (int, float)
_NO_DEFAULT: Any = object()


def check_type(value: Any, types: type | tuple[type, ...], name: str, expected: str) -> Any:
    """Return `value` if it has one of `types`. `name` and `expected` are for the error message."""
    if not isinstance(value, types):
        raise ValueError(f"{name} must be {expected}, not {reprlib.repr(value)}")
    return value


def check_record(value: Any, name: str = "the record") -> Record:
    """Return `value` if it is a JSON object."""
    return check_type(value, dict, name, "an object")


def check_id(value: Any, name: str) -> Any:
    """Return `value` if it is a number or a string."""
    return check_type(value, (int, str, float), name, "a number or a string")


def _get_value(record: Record, key: str, default: Any) -> Any:
    """An optional field that is null counts as absent."""
    if default is _NO_DEFAULT:
        return record[key]
    value = record.get(key)
    return default if value is None else value


def get_id(record: Record, key: str) -> Any:
    """Return `record[key]`, a number or a string."""
    return check_id(record[key], key)


def get_string(record: Record, key: str, default: str = _NO_DEFAULT) -> str:
    """Return the string `record[key]`, or any `default` if it is absent or null."""
    return check_type(_get_value(record, key, default), str, key, "a string")


def get_number(record: Record, key: str) -> float:
    """Return the number `record[key]`."""
    return check_type(record[key], NUMBER_TYPES, key, "a number")


def get_integer(record: Record, key: str) -> int:
    """Return `record[key]` as an int. MDETR's files store image sizes as strings."""
    value = check_type(record[key], (int, float, str), key, "an integer")
    try:
        return int(value)
    except (ValueError, OverflowError):
        raise ValueError(f"{key} must be an integer, not {reprlib.repr(value)}") from None


def get_list(record: Record, key: str, default: list[Any] = _NO_DEFAULT) -> list[Any]:
    """Return the list `record[key]`, or any `default` if it is absent or null."""
    return check_type(_get_value(record, key, default), (list, tuple), key, "a list")


def get_records(record: Record, key: str) -> list[Record]:
    """Return `record[key]`, a list of JSON objects."""
    return [check_record(item, f"each item of {key}") for item in get_list(record, key)]


def check_strings(value: Any, name: str) -> list[str]:
    """Return `value` if it is a list of strings."""
    items = check_type(value, list, name, "a list")
    return [check_type(item, str, f"each item of {name}", "a string") for item in items]


def get_numbers(record: Record, key: str, count: int) -> list[float]:
    """Return `record[key]`, a list of `count` numbers. It is much faster than `get_array`."""
    values = record[key]
    if type(values) is not list or len(values) != count:
        raise ValueError(f"{key} must be {count} numbers, not {reprlib.repr(values)}")
    for value in values:
        if not isinstance(value, NUMBER_TYPES):
            raise ValueError(f"{key} must be {count} numbers, not {reprlib.repr(values)}")
    return values


def get_array(record: Record, key: str, *shape: int) -> Array:
    """Return `record[key]` as a float array of `shape`."""
    values = record[key]
    try:
        return np.array(values, float).reshape(shape)
    except (TypeError, ValueError, OverflowError):
        size = "x".join(map(str, shape))
        raise ValueError(f"{key} must be {size} numbers, not {reprlib.repr(values)}") from None
