"""A `cached_property` for values that threads share."""

import functools
from typing import Any


class cached_property[T](functools.cached_property[T]):
    """If two threads compute the value, both get the first one's.

    The standard one keeps the last, which would free arrays whose addresses a running kernel holds.
    """

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
