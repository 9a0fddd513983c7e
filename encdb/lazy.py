"""A `cached_property` that takes no lock."""

import functools
from typing import Any, TypeVar

T = TypeVar("T")


class cached_property(functools.cached_property[T]):
    """Python 3.11's holds one lock for all instances, which deadlocks against ours and is inherited by a fork.

    Here two threads may both compute the value, and both get the first one's.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
