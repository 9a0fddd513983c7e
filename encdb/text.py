"""Stored values as people read them, and ids and filters as people type them."""

import json
import re
from collections.abc import Iterable
from typing import Any

# Control characters, lone surrogates, line separators, and the marks that reorder the text around them.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\u2028-\u202e\u2066-\u2069]")
_CONDITION = re.compile(r"\s*([^=!<>]*?)\s*(==|!=|<=|>=|=|<|>)\s*(.*?)\s*", re.DOTALL)
_LITERAL = re.compile(r"-?(0|[1-9][0-9]{0,17})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?|true|false|null")
_ORDER = {"<": "$lt", "<=": "$lte", ">": "$gt", ">=": "$gte"}


def shown(value: Any) -> str:
    """One line of text that can neither drive a terminal nor disguise itself."""
    if type(value) in (int, float):
        return repr(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if text.isprintable():
        return text
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def label(id: int | str) -> str:
    """The short form of an id: of a path, its file name."""
    return shown(str(id).rpartition("/")[2] or str(id))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def parse_id(text: str, kind: type | None) -> int | str:
    if kind is not int:
        return text
    try:
        return int(text)
    except ValueError:
        raise ValueError(f"this database's ids are integers, and {text!r} is not one") from None


def parse_where(conditions: Iterable[str]) -> dict[str, Any] | None:
    """The filter that needs all of `conditions`, each `FIELD=VALUE` (or !=, <, <=, >, >=) or a filter in JSON."""
    parts = [_condition(each) for each in conditions]
    return {"$and": parts} if parts else None


def _condition(text: str) -> Any:
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the filter is not valid JSON: {error}") from None
    match = _CONDITION.fullmatch(text)
    if not match or not match[1] or match[2] + match[3][:1] in ("=>", "=<", "<>"):
        raise ValueError(f"{text!r} is not a filter: write FIELD=VALUE, with one of = != < <= > >=, or JSON")
    field, sign, value = match.groups()
    # Typed text has no type: 2024 is the number, and also a folder's name or the start of a date.
    readings: list[Any] = [value]
    if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        readings = [value[1:-1]]
    elif _LITERAL.fullmatch(value):
        readings.append(json.loads(value))
    if sign in _ORDER:
        return {"$or": [{field: {_ORDER[sign]: each}} for each in readings if type(each) in (str, int, float)]}
    return {field: {"$nin" if sign == "!=" else "$in": readings}}
