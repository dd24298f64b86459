"""A vector-register type for Numba, with the few operations that the loops need.

Numba's auto-vectoriser cannot keep a block of a matrix product in registers, and libm calls stop
it altogether. These intrinsics emit LLVM vector instructions, which LLVM lowers for any processor.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, models, overload, register_model
from numpy.polynomial import Chebyshev, Polynomial

from kmedist.loops.cache import CPU_FEATURES

VECTOR_BYTES = 64 if "+avx512dq" in CPU_FEATURES else 32

# The LLVM values of an intrinsic's arguments.
Values = Sequence[ir.Value]
# What an intrinsic gives Numba: its signature, and the function that emits its instructions.
TypedEmitter = tuple[Signature, Callable[..., ir.Value]]


class Vector(types.Type):
    """Numba's type for one register of floats, each in a *lane*."""

    def __init__(self, dtype: types.Float) -> None:
        self.dtype = dtype
        super().__init__(name=f"Vector({dtype})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    """Tells Numba which LLVM type a ``Vector`` is."""

    def __init__(self, manager: DataModelManager, vector: Vector) -> None:
        bits = vector.dtype.bitwidth
        element = ir.FloatType() if bits == 32 else ir.DoubleType()
        super().__init__(manager, vector, ir.VectorType(element, 8 * VECTOR_BYTES // bits))


def _bits(vector: ir.Value) -> int:
    """The precision of a vector's lanes: 32 or 64."""
    return 8 * VECTOR_BYTES // vector.type.count


def _constant(like: ir.Value, value: float) -> ir.Value:
    return ir.Constant(like.type, [value] * like.type.count)


def _call(builder: ir.IRBuilder, name: str, *vectors: ir.Value) -> ir.Value:
    """Call one of LLVM's own functions on vectors."""
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    full_name = f"llvm.{name}.v{kind.count}f{_bits(vectors[0])}"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), vectors
    )


def _address(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
) -> ir.Value:
    """Point at the vector that starts at a flat index of a contiguous array."""
    array = context.make_array(signature.args[0])(context, builder, args[0])
    vector = context.get_value_type(Vector(signature.args[0].dtype))
    return builder.bitcast(builder.gep(array.data, [args[1]]), vector.as_pointer())


@intrinsic
def load(typing: TypingContext, array: types.Array, index: types.Integer) -> TypedEmitter:
    """The vector that starts at a flat index of a contiguous array."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        return builder.load(_address(context, builder, signature, args), align=4)

    return Vector(array.dtype)(array, types.intp), emit


@intrinsic
def store(
    typing: TypingContext, array: types.Array, index: types.Integer, vector: Vector
) -> TypedEmitter:
    """Write a vector from a flat index of a contiguous array onwards."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        builder.store(args[2], _address(context, builder, signature, args), align=4)
        return context.get_dummy_value()

    return types.none(array, types.intp, vector), emit


def _splat(builder: ir.IRBuilder, kind: ir.VectorType, scalar: ir.Value) -> ir.Value:
    """A vector with this scalar in every lane."""
    first = builder.insert_element(ir.Constant(kind, None), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(
        first, first, ir.Constant(ir.VectorType(ir.IntType(32), kind.count), None)
    )


@intrinsic
def broadcast(typing: TypingContext, array: types.Array, index: types.Integer) -> TypedEmitter:
    """The element at a flat index of a contiguous array, in every lane."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        data = context.make_array(array)(context, builder, args[0]).data
        kind = context.get_value_type(signature.return_type)
        return _splat(builder, kind, builder.load(builder.gep(data, [args[1]])))

    return Vector(array.dtype)(array, types.intp), emit


@intrinsic
def full(typing: TypingContext, like: types.Array | Vector, value: types.Number) -> TypedEmitter:
    """A number in every lane, in the precision of the array or vector ``like``."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        return _splat(builder, context.get_value_type(signature.return_type), args[1])

    return Vector(like.dtype)(like, like.dtype), emit


@intrinsic
def lanes(typing: TypingContext, array: types.Array) -> TypedEmitter:
    """How many of an array's elements one vector holds."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        return context.get_constant(types.intp, 8 * VECTOR_BYTES // array.dtype.bitwidth)

    return types.intp(array), emit


def _lanewise(build: Callable[..., ir.Value], arity: int) -> Any:
    """Make an intrinsic of ``build(builder, *vectors)``."""

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        return build(builder, *args)

    typers: list[Callable[..., Any]] = [
        lambda typing, a: (a(a), emit),
        lambda typing, a, b: (a(a, a), emit),
        lambda typing, a, b, c: (a(a, a, a), emit),
    ]
    return intrinsic(typers[arity - 1])


def _overload_operator(symbol: Callable[..., object], build: Callable[..., ir.Value]) -> None:
    """Let compiled code use a binary operator on vectors."""
    apply = _lanewise(build, 2)
    # The outer function is given the operands' types, and the inner one is compiled for them.
    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if isinstance(a, Vector) else None)


_overload_operator(operator.add, ir.IRBuilder.fadd)
_overload_operator(operator.sub, ir.IRBuilder.fsub)
_overload_operator(operator.mul, ir.IRBuilder.fmul)
_overload_operator(operator.truediv, ir.IRBuilder.fdiv)


def _series(
    function: Callable[[np.ndarray], np.ndarray], domain: list[float], degrees: dict[int, int]
) -> dict[int, list[float]]:
    """Near-minimax polynomial coefficients, highest first, for argument precision."""
    return {
        bits: Chebyshev.interpolate(function, degree, domain)
        .convert(kind=Polynomial)
        .coef[::-1]
        .tolist()
        for bits, degree in degrees.items()
    }


# sin(2πt)/t and cos(2πt) as polynomials in t², and (2^f − 1)/f. Errors: under 2e-6, and 1e-14.
_SINE = _series(lambda u: 2 * np.pi * np.sinc(2 * np.sqrt(u)), [0, 0.25], {32: 5, 64: 10})
_COSINE = _series(lambda u: np.cos(2 * np.pi * np.sqrt(u)), [0, 0.25], {32: 5, 64: 10})
_EXP2 = _series(lambda f: np.expm1(np.log(2) * f) / f, [-0.5, 0.5000001], {32: 4, 64: 11})

# Below these powers of two, weighted sums would become subnormal, which is very slow.
LOWEST_POWER = {32: -90.0, 64: -900.0}
_TO_NEAREST = 0b1000


def _horner(builder: ir.IRBuilder, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
    """The polynomial with these coefficients, highest first, at x."""
    result = _constant(x, float(coefficients[0]))
    for coefficient in coefficients[1:]:
        result = _call(builder, "fmuladd", result, x, _constant(x, float(coefficient)))
    return result


def _emit_maximum(builder: ir.IRBuilder, x: ir.Value, bound: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered(">", x, bound), x, bound)


def _emit_floor_exponent(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    return _emit_maximum(builder, x, _constant(x, LOWEST_POWER[_bits(x)]))


def _avx512(builder: ir.IRBuilder, name: str, x: ir.Value, other: ir.Value) -> ir.Value:
    """Call an AVX-512 instruction, in every lane and with the usual rounding."""
    arguments = [x, other, x, ir.IntType(x.type.count)(-1), ir.IntType(32)(4)]
    signature = ir.FunctionType(x.type, [argument.type for argument in arguments])
    full_name = f"llvm.x86.avx512.mask.{name}.p{'s' if _bits(x) == 32 else 'd'}.512"
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, full_name), arguments
    )


def _emit_fraction(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    if VECTOR_BYTES == 64:
        return _avx512(builder, "reduce", x, ir.IntType(32)(_TO_NEAREST))
    return builder.fsub(x, _call(builder, "rint", x))


@intrinsic
def add_waves(
    typing: TypingContext, weight: Vector, turns: types.UniTuple, sums: types.UniTuple
) -> TypedEmitter:
    """Add weight · cos 2πt, and weight · sin 2πt, to their sums, for some vectors of turns t.

    ``sums`` has all the cosines, and then all the sines. The polynomials advance in step, which
    keeps the processor busier than one after another would.
    """

    def emit(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Values
    ) -> ir.Value:
        w = args[0]
        fractions = [_emit_fraction(builder, t) for t in cgutils.unpack_tuple(builder, args[1])]
        count = len(fractions)
        squares = 2 * [builder.fmul(t, t) for t in fractions]
        leading, *others = zip(
            *count * [_COSINE[_bits(w)]], *count * [_SINE[_bits(w)]], strict=True
        )
        values = [_constant(w, coefficient) for coefficient in leading]
        for coefficients in others:
            values = [
                _call(builder, "fmuladd", value, square, _constant(w, coefficient))
                for value, square, coefficient in zip(values, squares, coefficients, strict=True)
            ]
        factors = count * [w] + [builder.fmul(w, t) for t in fractions]
        terms = zip(factors, values, cgutils.unpack_tuple(builder, args[2]), strict=True)
        totals = [_call(builder, "fmuladd", *term) for term in terms]
        return context.make_tuple(builder, sums, totals)

    return sums(weight, turns, sums), emit


def _emit_exp2(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """2^x, as a polynomial in the fraction of x, with the whole part put into the exponent."""
    bits = _bits(x)
    if VECTOR_BYTES == 64:
        fraction = _emit_fraction(builder, x)
        return _avx512(
            builder,
            "scalef",
            _horner(builder, fraction, [*_EXP2[bits], 1.0]),
            builder.fsub(x, fraction),
        )
    mantissa_bits = 23 if bits == 32 else 52
    # Adding this rounds x to an integer, which then sits in the low bits of the sum.
    magic = _constant(x, 1.5 * 2**mantissa_bits)
    rounded = builder.fadd(x, magic)
    fraction = builder.fsub(x, builder.fsub(rounded, magic))
    power = _horner(builder, fraction, [*_EXP2[bits], 1.0])
    integers = ir.VectorType(ir.IntType(bits), x.type.count)
    whole = builder.bitcast(rounded, integers)
    exponent = builder.shl(whole, _constant(whole, mantissa_bits))
    return builder.bitcast(builder.add(builder.bitcast(power, integers), exponent), x.type)


def _emit_add_exp2(builder: ir.IRBuilder, x: ir.Value, total: ir.Value) -> ir.Value:
    """total + 2^x. Without AVX-512, one operation both scales the polynomial and adds it."""
    if VECTOR_BYTES == 64:
        return builder.fadd(total, _emit_exp2(builder, x))
    bits = _bits(x)
    mantissa_bits, bias = (23, 127) if bits == 32 else (52, 1023)
    magic = _constant(x, 1.5 * 2**mantissa_bits + bias)
    rounded = builder.fadd(x, magic)
    fraction = builder.fsub(x, builder.fsub(rounded, magic))
    whole = builder.bitcast(rounded, ir.VectorType(ir.IntType(bits), x.type.count))
    scale = builder.bitcast(builder.shl(whole, _constant(whole, mantissa_bits)), x.type)
    return _call(builder, "fmuladd", _horner(builder, fraction, [*_EXP2[bits], 1.0]), scale, total)


def _emit_hadamard(builder: ir.IRBuilder, x: ir.Value) -> ir.Value:
    """The Hadamard transform of a vector's lanes."""
    count = x.type.count
    stride = 1
    while stride < count:
        partners = ir.Constant(
            ir.VectorType(ir.IntType(32), count), [lane ^ stride for lane in range(count)]
        )
        signs = ir.Constant(x.type, [-1.0 if lane & stride else 1.0 for lane in range(count)])
        x = _call(builder, "fmuladd", x, signs, builder.shuffle_vector(x, x, partners))
        stride *= 2
    return x


fma = _lanewise(lambda builder, *abc: _call(builder, "fmuladd", *abc), 3)
sqrt = _lanewise(lambda builder, x: _call(builder, "sqrt", x), 1)
maximum = _lanewise(_emit_maximum, 2)
hadamard_of_lanes = _lanewise(_emit_hadamard, 1)
add_exp2 = _lanewise(_emit_add_exp2, 2)  # the second plus 2^first, for |first| ≤ 90
floor_exponent = _lanewise(_emit_floor_exponent, 1)
exp2 = _lanewise(_emit_exp2, 1)  # 2^x for x ≤ 0 that has been through floor_exponent
