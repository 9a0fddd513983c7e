"""`where=` filters: parsed and checked once, then evaluated over whole columns."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from encdb.engine.columns import Column
from encdb.engine.packing import pack
from encdb.inputs import plain_value

MAX_DEPTH, MAX_TERMS, MAX_CHOICES = 32, 1_000, 100_000
_MAX_OPERAND = 1 << 24  # items and characters
_ORDER = {"$lt": operator.lt, "$lte": operator.le, "$gt": operator.gt, "$gte": operator.ge}
_OPERATORS = ("$eq", "$ne", "$in", "$nin", *_ORDER, "$exists", "$not")

type Test = Callable[[Mapping[str, Column]], Any]


class Filter:
    def __init__(self, where: Any) -> None:
        self.fields: set[str] = set()
        self._terms = self._dicts = 0
        self._parts: list[Any] = []
        self.evaluate: Test = self._clause(where, 0)
        self.key = pack(self._parts)  # equal for equal filters

    def _enter(self, mapping: Any, depth: int, what: str) -> None:
        if not isinstance(mapping, Mapping):
            raise TypeError(f"{what} must be a dict, not {type(mapping).__name__}")
        self._dicts += 1
        self._parts.append(len(mapping))
        if depth > MAX_DEPTH or self._terms > MAX_TERMS or self._dicts > 4 * MAX_TERMS:
            raise ValueError(f"a filter may be nested {MAX_DEPTH} deep and have {MAX_TERMS:,} terms")

    def _clause(self, where: Any, depth: int) -> Test:
        self._enter(where, depth, "a filter")
        tests = []
        for name, value in where.items():
            if not isinstance(name, str):
                raise TypeError(f"a filter's field names must be strings, not {name!r}")
            self._parts.append(name)
            if name in ("$and", "$or"):
                if not isinstance(value, list | tuple) or not value:
                    raise ValueError(f"{name} takes a list of one or more filters")
                self._parts.append(len(value))
                tests.append(_combine([self._clause(each, depth + 1) for each in value], every=name == "$and"))
            elif name == "$not":
                tests.append(_negate(self._clause(value, depth + 1)))
            elif name.startswith("$"):
                raise ValueError(f"{name} cannot stand for a field; filters combine with $and, $or and $not")
            else:
                self.fields.add(name)
                tests.append(self._condition(name, value, depth))
        return _combine(tests, every=True)

    def _condition(self, field: str, value: Any, depth: int) -> Test:
        if not (isinstance(value, Mapping) and any(str(name).startswith("$") for name in value)):
            value = {"$eq": value}
        self._terms += len(value)
        self._enter(value, depth, "a condition")
        return _combine([self._operation(field, name, operand, depth) for name, operand in value.items()], every=True)

    def _operation(self, field: str, name: str, operand: Any, depth: int) -> Test:
        if name not in _OPERATORS:
            raise ValueError(f"unknown operator {name!r} on {field!r}; there are {', '.join(_OPERATORS)}")
        self._parts.append(name)
        if name == "$not":
            return _negate(self._condition(field, operand, depth + 1))
        if name in ("$in", "$nin"):
            if not isinstance(operand, list | tuple | set | frozenset | np.ndarray) or len(operand) > MAX_CHOICES:
                raise ValueError(f"{name} on {field!r} takes a list of at most {MAX_CHOICES:,} values")
            operand = list(operand)
        operand = plain_value(operand, f"the filter on {field!r}", most=_MAX_OPERAND)
        self._parts.append(operand)
        if name == "$exists":
            if not isinstance(operand, bool):
                raise TypeError(f"$exists on {field!r} takes True or False")
            return lambda columns: columns[field].exists() == operand
        if name in _ORDER:
            if isinstance(operand, bool) or not isinstance(operand, int | float | str):
                raise TypeError(f"{name} on {field!r} takes a number or a string, not {type(operand).__name__}")
            return lambda columns: columns[field].compare(_ORDER[name], operand)

        def among(columns: Mapping[str, Column]) -> np.ndarray:
            return columns[field].among(operand if name in ("$in", "$nin") else [operand])

        return _negate(among) if name in ("$ne", "$nin") else among


def _negate(test: Test) -> Test:
    return lambda columns: ~test(columns)


def _combine(tests: list[Test], *, every: bool) -> Test:
    def combined(columns: Mapping[str, Column]) -> Any:
        result = np.bool_(every)
        for test in tests:
            result = result & test(columns) if every else result | test(columns)
        return result

    return tests[0] if len(tests) == 1 else combined
