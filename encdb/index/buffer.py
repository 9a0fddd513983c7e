"""A kernel argument that takes `bytes`, an `array.array` or a contiguous NumPy array, as its address and size.

Beside a kernel that answers in microseconds, NumPy's and numba's handling of arrays is most of a call's cost.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, models, register_model, unbox

_INT, _WORD = ir.IntType(32), ir.IntType(64)


class _Buffer(types.UniTuple):
    """A type of its own, so that it has its own unboxing."""


register_model(_Buffer)(models.UniTupleModel)
BUFFER = _Buffer(types.int64, 2)


@unbox(_Buffer)
def _unbox(buffer: _Buffer, source: Any, c: Any) -> NativeValue:
    """The caller's reference keeps the memory alive, so the buffer is released at once."""
    builder, described = c.builder, c.pyapi.alloca_buffer()
    kind = ir.FunctionType(_INT, [source.type, described.type, _INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "PyObject_GetBuffer")
    failed = cgutils.is_not_null(builder, builder.call(function, [source, described, _INT(0)]))
    words = builder.bitcast(described, _WORD.as_pointer())  # Py_buffer starts with buf, obj and len
    fields = [builder.load(builder.gep(words, [_INT(index)])) for index in (0, 2)]
    with builder.if_then(builder.not_(failed)):
        c.pyapi.release_buffer(described)
    return NativeValue(c.context.make_tuple(builder, buffer, fields), is_error=failed)
