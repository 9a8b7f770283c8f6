"""A vector of float32 lanes for Numba, with loads and stores that widen and round in registers.

The order of every sum is written out, so no fast-math flag is needed and NaN and Inf go through.
Memory is reached by address and index. A `like` argument gives the dtype there by its own type.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.datamodel import models
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global

Vector = Any
Like = Any  # a float32 for float32, a uint16 for float16, an int16 for bfloat16

_TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()
LANES = 16 if "+avx512bw" in FEATURES else 8
_HAS_HALF = "+f16c" in FEATURES or _TRIPLE.startswith(("aarch64", "arm64"))

_I16, _I32, _I64, _F32 = ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, LANES), ir.VectorType(_I32, LANES)


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_V, _F, _N = _VectorType("vector"), types.float32, types.int64
extending.register_model(_VectorType)(lambda dmm, t: models.PrimitiveModel(dmm, t, _FLOATS))

inline = extending.register_jitable(forceinline=True, error_model="numpy")
kernel = extending.register_jitable(error_model="numpy")


def _native(result: Any, *arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `build(builder, *values)` callable from compiled code. `None` marks a `like`."""

    def decorate(build: Callable[..., Any]) -> Any:
        return _define(build, build, result, arguments)

    return decorate


def _define(key: Any, build: Callable[..., Any], result: Any, arguments: tuple[Any, ...]) -> Any:
    """A number that is given for a vector goes into every lane."""

    def typer(*given: Any) -> Any:
        applies = key is build or _V in given  # an operator is ours only if a vector is involved
        return result if applies and len(given) == len(arguments) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        ready = []
        for value, given, wanted in zip(values, signature.args, arguments, strict=True):
            if wanted is None:
                ready.append(given)
            elif wanted == _V and given != _V:
                ready.append(_splat(builder, context.cast(builder, value, given, _F)))
            else:
                ready.append(context.cast(builder, value, given, wanted))
        out = build(builder, *ready)
        return context.get_dummy_value() if out is None else out

    def generic(self: Any, args: Any, kwargs: Any) -> Any:
        return result(*args) if typer(*args) else None

    template = type(
        f"Template_{build.__name__}", (AbstractTemplate,), {"key": key, "generic": generic}
    )
    infer_global(key, types.Function(template))
    either = [(_VectorType, types.Any), (types.Number, _VectorType)]
    for pattern in [(types.VarArg(types.Any),)] if key is build else either:
        extending.lower_builtin(key, *pattern)(lower)
    return key


def _same(like: Any, element: Any) -> Any:
    return ir.VectorType(element, like.type.count)


def _all(like: Any, element: Any, value: float) -> Any:
    return ir.Constant(_same(like, element), [value] * like.type.count)


def _splat(b: Any, x: Any, lanes: int = LANES) -> Any:
    one = b.insert_element(ir.Constant(ir.VectorType(x.type, lanes), None), x, _I32(0))
    return _shuffle(b, one, [0] * lanes)


def _shuffle(b: Any, v: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(v, v, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))


def call(b: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def widen(b: Any, like: Any, raw: Any) -> Any:
    if like == _F:
        return raw
    floats, bits = _same(raw, _F32), b.zext(raw, _same(raw, _I32))

    def n(value: int) -> Any:
        return _all(raw, _I32, value)

    if like == types.int16:
        return b.bitcast(b.shl(bits, n(16)), floats)
    if _HAS_HALF:
        return b.fpext(b.bitcast(raw, _same(raw, ir.HalfType())), floats)
    # Shifted into place, a float16 is a float32 that is 2**112 times too small.
    magnitude = b.shl(b.and_(bits, n(0x7FFF)), n(13))
    scaled = b.bitcast(b.fmul(b.bitcast(magnitude, floats), _all(raw, _F32, 2.0**112)), bits.type)
    special = b.icmp_unsigned(">=", magnitude, n(0x7C00 << 13))
    unsigned = b.select(special, b.or_(magnitude, n(0x7F800000)), scaled)
    return b.bitcast(b.or_(unsigned, b.shl(b.and_(bits, n(0x8000)), n(16))), floats)


def narrow(b: Any, like: Any, v: Any) -> Any:
    """To nearest, ties to even."""
    if like == _F:
        return v
    shorts, bits = _same(v, _I16), b.bitcast(v, _same(v, _I32))

    def n(value: int) -> Any:
        return _all(v, _I32, value)

    def drop(x: Any, count: int) -> Any:
        odd = b.and_(b.lshr(x, n(count)), n(1))
        return b.lshr(b.add(b.add(x, n(2 ** (count - 1) - 1)), odd), n(count))

    is_nan = b.fcmp_unordered("uno", v, v)
    if like == types.int16:
        return b.trunc(b.select(is_nan, n(0x7FC0), drop(bits, 16)), shorts)
    if _HAS_HALF:
        return b.bitcast(b.fptrunc(v, _same(v, ir.HalfType())), shorts)
    size = b.and_(bits, n(0x7FFFFFFF))
    # Adding 0.5 rounds a small value to a multiple of 2**-24, the step of float16's subnormals.
    aligned = b.bitcast(b.fadd(b.bitcast(size, v.type), _all(v, _F32, 0.5)), bits.type)
    small, normal = b.sub(aligned, n(0x3F000000)), drop(b.sub(size, n(112 << 23)), 13)
    out = b.select(b.icmp_unsigned("<", size, n(113 << 23)), small, normal)
    out = b.select(b.icmp_unsigned(">=", size, n(143 << 23)), n(0x7C00), out)
    out = b.or_(b.select(is_nan, n(0x7E00), out), b.and_(b.lshr(bits, n(16)), n(0x8000)))
    return b.trunc(out, shorts)


def _pointer(b: Any, like: Any, address: Any, index: Any, lanes: int) -> tuple[Any, Any, int]:
    element, size = (_F32, 4) if like == _F else (_I16, 2)
    kind = ir.VectorType(element, lanes)
    at = b.gep(b.inttoptr(address, element.as_pointer()), [index])
    return b.bitcast(at, kind.as_pointer()), kind, size


def _below(b: Any, count: Any) -> Any:
    clamped = b.trunc(b.select(b.icmp_signed("<", count, _I64(LANES)), count, _I64(LANES)), _I32)
    return b.icmp_signed("<", ir.Constant(_INTS, list(range(LANES))), _splat(b, clamped))


@_native(_V, None, _N, _N, _N)
def load(b: Any, like: Like, address: Any, index: Any, count: Any) -> Vector:
    """At most `count` elements. The lanes after them are zero, and their memory is not touched."""
    pointer, kind, size = _pointer(b, like, address, index, LANES)
    raw = cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(b.load(pointer, align=size), raw)
        with part:
            name = f"llvm.masked.load.v{LANES}{'f32' if size == 4 else 'i16'}.p0"
            zeros = ir.Constant(kind, None)
            b.store(call(b, name, kind, pointer, _I32(size), _below(b, count), zeros), raw)
    return widen(b, like, b.load(raw))


@_native(types.none, None, _N, _N, _N, _V)
def store(b: Any, like: Like, address: Any, index: Any, count: Any, v: Vector) -> None:
    pointer, _, size = _pointer(b, like, address, index, LANES)
    raw = narrow(b, like, v)
    with b.if_else(b.icmp_signed(">=", count, _I64(LANES)), likely=True) as (whole, part):
        with whole:
            b.store(raw, pointer, align=size)
        with part:
            name = f"llvm.masked.store.v{LANES}{'f32' if size == 4 else 'i16'}.p0"
            call(b, name, ir.VoidType(), raw, pointer, _I32(size), _below(b, count))


@_native(_F, None, _N, _N)
def get(b: Any, like: Like, address: Any, index: Any) -> Any:
    pointer, _, size = _pointer(b, like, address, index, 1)
    return b.extract_element(widen(b, like, b.load(pointer, align=size)), _I32(0))


@_native(types.none, None, _N, _N, _F)
def put(b: Any, like: Like, address: Any, index: Any, x: Any) -> None:
    pointer, _, size = _pointer(b, like, address, index, 1)
    b.store(narrow(b, like, _splat(b, x, 1)), pointer, align=size)


@_native(_N, None)
def size_of(b: Any, like: Like) -> Any:
    return _I64(4 if like == _F else 2)


@_native(_V, None, _V)
def rounded(b: Any, like: Like, v: Vector) -> Vector:
    return widen(b, like, narrow(b, like, v))


@_native(_V, _V)
def splat(b: Any, v: Vector) -> Vector:
    return v


@_native(_V, _V, _V, _V)
def fma(b: Any, x: Vector, y: Vector, z: Vector) -> Vector:
    return call(b, f"llvm.fmuladd.v{LANES}f32", _FLOATS, x, y, z)


@_native(_V, _V)
def absolute(b: Any, v: Vector) -> Vector:
    return call(b, f"llvm.fabs.v{LANES}f32", _FLOATS, v)


@_native(_V, _V, _V, _V, _V)
def if_less(b: Any, x: Vector, y: Vector, then: Vector, otherwise: Vector) -> Vector:
    """A NaN is not less than anything."""
    return b.select(b.fcmp_ordered("<", x, y), then, otherwise)


@_native(_V, _V, _N, _V)
def first(b: Any, v: Vector, count: Any, fill: Vector) -> Vector:
    return b.select(_below(b, count), v, fill)


@_native(_V, _V)
def power_of_two(b: Any, v: Vector) -> Vector:
    """2**n, for lanes that hold 1.5 * 2**23 + n."""
    bits = b.add(b.bitcast(v, _INTS), _all(v, _I32, 127))
    return b.bitcast(b.shl(bits, _all(v, _I32, 23)), _FLOATS)


@_native(_V, _V)
def doubled(b: Any, v: Vector) -> Vector:
    """a b c … as a a b b …"""
    return _shuffle(b, v, [lane // 2 for lane in range(LANES)])


@_native(_V, _V)
def turned(b: Any, v: Vector) -> Vector:
    """a b c d … as -b a -d c …"""
    signs = ir.Constant(_FLOATS, [-1.0, 1.0] * (LANES // 2))
    return b.fmul(_shuffle(b, v, [lane ^ 1 for lane in range(LANES)]), signs)


def _fold(b: Any, v: Vector, join: Callable[[Any, Any], Any]) -> Any:
    while (half := v.type.count // 2) > 0:
        v = join(_shuffle(b, v, list(range(half))), _shuffle(b, v, list(range(half, 2 * half))))
    return b.extract_element(v, _I32(0))


@_native(_F, _V)
def total(b: Any, v: Vector) -> Any:
    return _fold(b, v, b.fadd)


@_native(_V, _V, _V, _V, _V)
def totals(b: Any, v0: Vector, v1: Vector, v2: Vector, v3: Vector) -> Vector:
    """The `total` of each, to the bit, in the first four lanes. It takes far fewer shuffles."""

    def halve(x: Any, y: Any, run: int) -> Any:
        """Each run of lanes in x and then in y becomes the sum of its two halves."""
        low = [lane for lane in range(2 * LANES) if lane % run < run // 2]
        halves = (ir.Constant(_INTS, [lane + by for lane in low]) for by in (0, run // 2))
        return b.fadd(*(b.shuffle_vector(x, y, lanes) for lanes in halves))

    v, run = halve(halve(v0, v1, LANES), halve(v2, v3, LANES), LANES // 2), LANES // 4
    while run > 1:
        v, run = halve(v, v, run), run // 2
    return v


@_native(_F, _V)
def largest(b: Any, v: Vector) -> Any:
    return _fold(b, v, lambda x, y: b.select(b.fcmp_ordered("<", x, y), y, x))


@_native(types.none, _N)
def prefetch(b: Any, address: Any) -> None:
    """A hint, which is safe at any address."""
    pointer = b.inttoptr(address, cgutils.voidptr_t)
    call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(3), _I32(1))


@_native(types.int32, _N, _N, _N)
def call_c(b: Any, address: Any, x: Any, y: Any) -> Any:
    """A C function of at most two integers or pointers. By address, so that Numba can cache it."""
    return b.call(b.inttoptr(address, ir.FunctionType(_I32, [_I64, _I64]).as_pointer()), [x, y])


@_native(types.voidptr, _N)
def at(b: Any, address: Any) -> Any:
    return b.inttoptr(address, cgutils.voidptr_t)


for _operator, _name in {
    operator.add: "fadd",
    operator.sub: "fsub",
    operator.mul: "fmul",
    operator.truediv: "fdiv",
}.items():
    _define(_operator, getattr(ir.IRBuilder, _name), _V, (_V, _V))
