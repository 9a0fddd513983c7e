"""Vectors and pointers for numba kernels, as LLVM IR.

Kernels use vectors of a fixed logical length, which LLVM splits to fit the CPU's registers. Only `lookup` and
`dot4` name instructions, chosen by the target's features, and each has a portable form.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, models, register_model
from numba.np.numpy_support import as_dtype

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
# Lane counts that fill the widest register: with bytes, with 16-bit and with 32-bit values.
BYTES, SHORTS, WORDS = -1, -2, -4


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"vector({dtype} x {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _operation(typer: Callable[..., Any]) -> Any:
    return intrinsic(prefer_literal=True)(typer)


def _features(context: Any) -> set[str]:
    triple, _, features = context.codegen().magic_tuple()
    found = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return found | {"neon"} if triple.startswith(("aarch64", "arm64")) else found


def _register_bytes(context: Any) -> int:
    return 64 if "avx512bw" in _features(context) else 32


def _lanes(lanes: Any) -> int:
    """A literal count of lanes. A negative one, -n, stands for one n-th of the widest register's bytes."""
    count = int(lanes.literal_value)
    return count if count > 0 else _register_bytes(cpu_target.target_context) // -count


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _shuffle(builder: Any, first: Any, second: Any, order: Any) -> Any:
    order = list(order)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(order)), order))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), ir.Undefined), scalar, I32(0))
    return _shuffle(builder, single, single, [0] * lanes)


def _as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    return _broadcast(builder, context.cast(builder, value, given, vector.dtype), vector.lanes)


def _element(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    """The address of element `args[1]` of `args[0]`, a pointer or a contiguous array."""
    base = args[0]
    if isinstance(sig.args[0], types.Array):
        base = context.make_array(sig.args[0])(context, builder, base).data
    return builder.gep(base, [context.cast(builder, args[1], sig.args[1], types.intp)])


def _arithmetic(builder: Any, name: str, dtype: Any, left: Any, right: Any) -> Any:
    real = isinstance(dtype, types.Float)
    if name in ("min", "max"):
        compare = builder.fcmp_ordered if real else builder.icmp_signed
        return builder.select(compare("<" if name == "min" else ">", left, right), left, right)
    if real:
        return getattr(builder, f"f{name}")(left, right, flags=("contract",))
    return getattr(builder, name)(left, right)


def _define(name: str, *operators: Any) -> None:
    """Give vectors an operator. The right operand may be a scalar."""

    class Template(AbstractTemplate):
        def generic(self, args: Any, keywords: Any) -> Any:
            if (
                len(args) == 2
                and isinstance(args[0], Vector)
                and (args[1] == args[0] or args[1] in types.number_domain)
            ):
                return signature(args[0], *args)

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        right = _as_vector(context, builder, args[1], sig.args[1], sig.args[0])
        return _arithmetic(builder, name, sig.args[0].dtype, args[0], right)

    for each in operators:
        infer_global(each)(type("VectorOperator", (Template,), {}))
        lower_builtin(each, Vector, types.Any)(lower)


def minimum(left: Any, right: Any) -> Any:
    """Lane by lane, in kernels only."""


def maximum(left: Any, right: Any) -> Any:
    """Lane by lane, in kernels only."""


_define("add", operator.add, operator.iadd)
_define("sub", operator.sub, operator.isub)
_define("mul", operator.mul, operator.imul)
_define("and_", operator.and_)
_define("shl", operator.lshift)
_define("lshr", operator.rshift)
_define("min", minimum)
_define("max", maximum)


@_operation
def register_bytes(typing: Any) -> Any:
    """64 with AVX-512, else 32."""
    return types.intp(), lambda context, builder, sig, args: I64(_register_bytes(context))


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """An address as a pointer to `dtype`. The caller keeps the memory alive."""
    result = types.CPointer(dtype.dtype)
    return result(types.int64, dtype), lambda c, builder, sig, args: builder.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def record(typing: Any, address: Any, dtype: Any) -> Any:
    """The structure at an address."""
    result = dtype.dtype
    return result(types.int64, dtype), lambda c, builder, sig, args: builder.inttoptr(args[0], c.get_value_type(result))


@intrinsic
def at(typing: Any, memory: Any, index: Any) -> Any:
    """A pointer to one element of an array or pointer. It does not keep an array alive."""
    return types.CPointer(memory.dtype)(memory, index), _element


@intrinsic
def retype(typing: Any, memory: Any, dtype: Any) -> Any:
    result = types.CPointer(dtype.dtype)
    return result(memory, dtype), lambda c, builder, sig, args: builder.bitcast(args[0], c.get_value_type(result))


@intrinsic
def prefetch(typing: Any, memory: Any, index: Any) -> Any:
    def lower(context: Any, builder: Any, sig: Any, args: Any) -> None:
        target = builder.bitcast(_element(context, builder, sig, args), I8.as_pointer())
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(3), I32(1))

    return types.none(memory, index), lower


@_operation
def load(typing: Any, memory: Any, index: Any, lanes: Any) -> Any:
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    result = Vector(memory.dtype, _lanes(lanes))

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        target = context.get_value_type(result).as_pointer()
        return builder.load(builder.bitcast(_element(context, builder, sig, args), target), align=1)

    return result(memory, index, lanes), lower


@intrinsic
def store(typing: Any, memory: Any, index: Any, vector: Any) -> Any:
    def lower(context: Any, builder: Any, sig: Any, args: Any) -> None:
        builder.store(args[2], builder.bitcast(_element(context, builder, sig, args), args[2].type.as_pointer()), 1)

    return (types.none(memory, index, vector), lower) if memory.dtype == vector.dtype else None


@_operation
def splat(typing: Any, value: Any, dtype: Any, lanes: Any) -> Any:
    if not isinstance(lanes, types.IntegerLiteral):
        return None
    result = Vector(dtype.dtype, _lanes(lanes))
    return result(value, dtype, lanes), lambda c, builder, sig, args: _as_vector(c, builder, args[0], value, result)


@intrinsic
def convert(typing: Any, vector: Any, dtype: Any) -> Any:
    """Each lane's value in another type; floats truncate to integers, and narrower integers widen unsigned."""
    source, target = as_dtype(vector.dtype), as_dtype(dtype.dtype)
    wider = target.itemsize > source.itemsize
    if source.kind == "f":
        name = "fptosi" if target.kind != "f" else "fpext" if wider else "fptrunc"
    else:
        name = "sitofp" if target.kind == "f" else "zext" if wider else "trunc"
    result = Vector(dtype.dtype, vector.lanes)
    return result(vector, dtype), lambda c, builder, sig, args: getattr(builder, name)(
        args[0], c.get_value_type(result)
    )


@intrinsic
def view(typing: Any, value: Any, dtype: Any) -> Any:
    """The same bits as another type, for a vector or a scalar."""
    result = dtype.dtype
    if isinstance(value, Vector):
        result = Vector(result, value.lanes * value.dtype.bitwidth // result.bitwidth)
    return result(value, dtype), lambda c, builder, sig, args: builder.bitcast(args[0], c.get_value_type(result))


def _halve(builder: Any, name: str, dtype: Any, value: Any, lanes: int) -> Any:
    while value.type.count > lanes:
        half = value.type.count // 2
        low, high = (_shuffle(builder, value, value, range(start, start + half)) for start in (0, half))
        value = _arithmetic(builder, name, dtype, low, high)
    return value


def _reduction(name: str) -> Any:
    def reduce(typing: Any, vector: Any) -> Any:
        def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            return builder.extract_element(_halve(builder, name, vector.dtype, args[0], 1), I32(0))

        return vector.dtype(vector), lower

    reduce.__name__ = reduce.__qualname__ = f"reduce_{name}"
    return intrinsic(reduce)


total, least, greatest = _reduction("add"), _reduction("min"), _reduction("max")


def _folding(name: str) -> Any:
    """Combine a vector's halves until so many `lanes` remain."""

    def fold(typing: Any, vector: Any, lanes: Any) -> Any:
        if not isinstance(lanes, types.IntegerLiteral):
            return None
        result = Vector(vector.dtype, lanes.literal_value)
        return result(vector, lanes), lambda c, builder, sig, args: _halve(
            builder, name, vector.dtype, args[0], result.lanes
        )

    fold.__name__ = fold.__qualname__ = f"fold_{name}"
    return _operation(fold)


fold, fold_least = _folding("add"), _folding("min")


@intrinsic
def join(typing: Any, low: Any, high: Any) -> Any:
    result = Vector(low.dtype, 2 * low.lanes)
    return result(low, high), lambda c, builder, sig, args: _shuffle(builder, args[0], args[1], range(result.lanes))


@intrinsic
def add_pairs(typing: Any, vector: Any) -> Any:
    """Half as many lanes, each the sum of two neighbours."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        even, odd = (_shuffle(builder, args[0], args[0], range(first, vector.lanes, 2)) for first in (0, 1))
        return _arithmetic(builder, "add", vector.dtype, even, odd)

    return Vector(vector.dtype, vector.lanes // 2)(vector), lower


@intrinsic
def narrow(typing: Any, low: Any, high: Any) -> Any:
    """The lanes of two int32 vectors, 0 to 255, as bytes; and those once more."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        joined = builder.trunc(
            _shuffle(builder, args[0], args[1], range(2 * low.lanes)), ir.VectorType(I8, 2 * low.lanes)
        )
        return _shuffle(builder, joined, joined, [*range(2 * low.lanes)] * 2)

    return Vector(types.uint8, 4 * low.lanes)(low, high), lower


@_operation
def exchange(typing: Any, vector: Any, distance: Any) -> Any:
    """Lane i takes lane i ^ distance."""
    if not isinstance(distance, types.IntegerLiteral):
        return None
    order = [lane ^ distance.literal_value for lane in range(vector.lanes)]
    return vector(vector, distance), lambda context, builder, sig, args: _shuffle(builder, args[0], args[0], order)


def _comparison(name: str, relation: str) -> Any:
    """An integer whose bit i says whether float lane i stands so to `bound`, a scalar or a vector."""

    def compare(typing: Any, vector: Any, bound: Any) -> Any:
        def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
            lanes = builder.fcmp_ordered(relation, args[0], _as_vector(context, builder, args[1], bound, vector))
            return builder.zext(builder.bitcast(lanes, ir.IntType(vector.lanes)), I64)

        return types.int64(vector, bound), lower

    compare.__name__ = compare.__qualname__ = name
    return intrinsic(compare)


at_most, below = _comparison("at_most", "<="), _comparison("below", "<")


@intrinsic
def nonzero(typing: Any, vector: Any) -> Any:
    """An integer whose bit i says whether integer lane i is not 0."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        lanes = builder.icmp_unsigned("!=", args[0], ir.Constant(args[0].type, None))
        return builder.zext(builder.bitcast(lanes, ir.IntType(vector.lanes)), I64)

    return types.int64(vector), lower


@intrinsic
def tally(typing: Any, counts: Any, vector: Any, bound: Any) -> Any:
    """Add 1 to each int32 lane of `counts` whose float lane is at most `bound`."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        lanes = builder.fcmp_ordered("<=", args[1], _as_vector(context, builder, args[2], bound, vector))
        return builder.sub(args[0], builder.sext(lanes, args[0].type))

    return counts(counts, vector, bound), lower


@intrinsic
def count_bits(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, sig, args: builder.ctpop(args[0])


@intrinsic
def differing_bits(typing: Any, left: Any, right: Any) -> Any:
    """The Hamming distance of two vectors of integers."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        whole = ir.IntType(left.lanes * left.dtype.bitwidth)
        count = builder.ctpop(builder.xor(*(builder.bitcast(each, whole) for each in args)))
        return builder.trunc(count, I32)

    return types.int32(left, right), lower


@intrinsic
def lowest_bit(typing: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, sig, args: builder.cttz(args[0], ir.IntType(1)(0))


@intrinsic
def lookup(typing: Any, tables: Any, nibbles: Any) -> Any:
    """Each byte of `nibbles` (0 to 15) picks from the 16 bytes of `tables` that lie beside it."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        features, kind = _features(context), args[0].type
        if "avx512bw" in features:
            return _call(builder, "llvm.x86.avx512.pshuf.b.512", kind, *args)
        if "avx2" in features and tables.lanes == 32:
            return _call(builder, "llvm.x86.avx2.pshuf.b", kind, *args)
        parts = []
        for start in range(0, tables.lanes, 16):
            table, picks = (_shuffle(builder, each, each, range(start, start + 16)) for each in args)
            if "neon" in features:
                part = _call(builder, "llvm.aarch64.neon.tbl1.v16i8", table.type, table, picks)
            else:
                part = table
                for lane in map(I32, range(16)):
                    picked = builder.extract_element(table, builder.extract_element(picks, lane))
                    part = builder.insert_element(part, picked, lane)
            parts.append(part)
        while len(parts) > 1:
            parts = [*parts[2:], _shuffle(builder, parts[0], parts[1], range(2 * parts[0].type.count))]
        return parts[0]

    return tables(tables, nibbles), lower


@intrinsic
def dot4(typing: Any, sums: Any, unsigned: Any, signed: Any) -> Any:
    """Add to each int32 lane the dot product of its four bytes in `unsigned` (0 to 127) and `signed`."""

    def lower(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        features, lanes, kind = _features(context), sums.lanes, args[0].type
        left, right = (builder.bitcast(each, ir.VectorType(I8, 4 * lanes)) for each in args[1:])
        if features & ({"avx512vnni"} if lanes == 16 else {"avxvnni"}):
            return _call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", kind, args[0], left, right)
        if ("avx512bw" if lanes == 16 else "avx2") in features:
            prefix, suffix = ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512")
            if lanes == 8:
                prefix, suffix = ("avx2.pmadd.ub.sw", "avx2.pmadd.wd")
            pairs = _call(builder, f"llvm.x86.{prefix}", ir.VectorType(I16, 2 * lanes), left, right)
            ones = ir.Constant(pairs.type, [1] * 2 * lanes)
            return builder.add(args[0], _call(builder, f"llvm.x86.{suffix}", kind, pairs, ones))
        wide = ir.VectorType(I16, 4 * lanes)
        products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
        result = args[0]
        for byte in range(4):
            part = _shuffle(builder, products, products, range(byte, 4 * lanes, 4))
            result = builder.add(result, builder.sext(part, kind))
        return result

    return sums(sums, unsigned, signed), lower
