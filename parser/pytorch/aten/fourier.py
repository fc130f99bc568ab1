"""Fourier transforms, as products with a matrix of roots of unity.

A long transform of a static length is split in two shorter ones (Cooley and Tukey), so that its
matrices are small constants.
"""

import math
from collections.abc import Sequence

import sympy
import torch

from layline.parser.pytorch.aten.complex_numbers import Complex, lowers_complex
from layline.parser.pytorch.aten.pointwise import arithmetic
from layline.parser.pytorch.aten.products import contract
from layline.parser.pytorch.builder import Body, Builder, Tensor, loops
from layline.parser.pytorch.scalars import Scalar
from layline.parser.pytorch.sizes import Size, is_static

_LONGEST_UNSPLIT = 256

_Parts = Sequence[Tensor]
"""The real part, and the imaginary one unless it is zero."""


def _roots(b: Builder, shape: Sequence[Size], length: Size, sign: int) -> list[Tensor]:
    """The parts of `exp(sign * 2 pi i * row * column / length)`."""
    dtype = b.result.dtype

    def part(function: str) -> Tensor:
        def root(at: Body) -> Scalar:
            turns = at.position(0).to(torch.float64) / at.take(length, torch.float64)
            return (turns * (sign * math.tau)).call(function).to(dtype)

        def element(at: Body) -> Scalar:
            power = (at.position(0) * at.position(1)).binary("rem", at.take(length, torch.int64))
            return at.gather(circle, [power])

        circle = b.compute([length], root)
        return b.compute(shape, element)

    key = "roots", *shape, length, sign, dtype
    return b.shared(key, lambda: [part("math.cos"), part("math.sin")])


def _direct(b: Builder, x: _Parts, axis: int, length: Size, count: Size, sign: int) -> _Parts:
    given = x[0].shape[axis]
    shape = [count if n == axis else size for n, size in enumerate(x[0].shape)]
    *outer, summed = loops(len(shape) + 1)
    places = [summed if n == axis else loop for n, loop in enumerate(outer)]
    cosines, sines = _roots(b, (given, count), length, sign)

    def product(part: Tensor, roots: Tensor, start: Tensor | None = None) -> Tensor:
        return contract(b, shape, [given], (part, places), (roots, [summed, outer[axis]]), start)

    real, imag = product(x[0], cosines), product(x[0], sines)
    if len(x) == 1:
        return real, imag
    negated_sines = _roots(b, (given, count), length, -sign)[1]
    return product(x[1], negated_sines, real), product(x[1], cosines, imag)


def _transformed(b: Builder, x: _Parts, axis: int, length: Size, count: Size, sign: int) -> _Parts:
    """The first `count` terms of the transform along `axis`, which zeros extend to `length`."""
    is_long = is_static(length, count, x[0].shape[axis]) and length > _LONGEST_UNSPLIT
    factors = [n for n in range(2, math.isqrt(length) + 1) if length % n == 0] if is_long else []
    if not factors:
        return _direct(b, x, axis, length, count, sign)
    outer, inner, shape = factors[-1], length // factors[-1], x[0].shape
    before, after = shape[:axis], shape[axis + 1 :]
    split, zeros = (*before, outer, inner, *after), [length - shape[axis], *[0] * len(after)]
    x = [b.reshape(b.pad(part, [0] * len(zeros), zeros, 0), split) for part in x]
    x = _transformed(b, x, axis, outer, outer, sign)
    roots = [
        y.moved(split, {0: axis, 1: axis + 1}) for y in _roots(b, (outer, inner), length, sign)
    ]

    def twiddled(at: Body) -> tuple[Scalar, Scalar]:
        real, imag, cosine, sine = map(at.read, (*x, *roots))
        return real * cosine - imag * sine, real * sine + imag * cosine

    turned = [b.compute(split, lambda at, n=n: twiddled(at)[n]) for n in (0, 1)]
    rows = -(-count // outer)
    swap = [*range(axis), axis + 1, axis, *range(axis + 2, len(split))]
    return [
        b.slice(b.reshape(part.permuted(swap), (*before, rows * outer, *after)), axis, 0, count)
        for part in _transformed(b, turned, axis + 1, inner, rows, sign)
    ]


def _along_all(b: Builder, x: _Parts, axes: Sequence[int], sign: int) -> _Parts:
    for axis in reversed(axes):
        x = _transformed(b, x, axis, x[0].shape[axis], b.result.shape[axis], sign)
    return x


def _normalised(b: Builder, x: Tensor, sizes: Sequence[Size], mode: int) -> Tensor:
    """Mode 1 divides by the root of the number of points, and mode 2 by that number."""
    if mode == 0:
        return x
    points = math.prod(sizes)
    scale = points ** (-mode / 2) if is_static(points) else sympy.Pow(points, -mode / 2)
    return arithmetic(b, Scalar.__mul__, x, scale)


def _transform(b: Builder, x: _Parts, axes: Sequence[int], mode: int, sign: int) -> Complex:
    sizes = [x[0].shape[axis] for axis in axes]
    return Complex(*(_normalised(b, part, sizes, mode) for part in _along_all(b, x, axes, sign)))


@lowers_complex("_fft_r2c")
def _from_real(b: Builder, x: Tensor, axes: Sequence[int], mode: int, _onesided: bool) -> Complex:
    return _transform(b, [x], axes, mode, -1)


@lowers_complex("_fft_c2c")
def _from_complex(b: Builder, x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    return _transform(b, (x.real, x.imag), axes, mode, -1 if forward else 1)


@lowers_complex("_fft_c2r")
def _to_real(b: Builder, x: Complex, axes: Sequence[int], mode: int, length: Size) -> Tensor:
    *others, axis = axes
    parts = _along_all(b, (x.real, x.imag), others, 1)

    def doubled(at: Body, part: Tensor) -> Scalar:
        """Most terms also stand for their conjugates, which add as much to the real part."""
        twice, term = at.position(axis) * 2, at.read(part)
        return ((twice > 0) & (twice < at.take(length, torch.int64))).where(term * 2, term)

    parts = [b.compute(part.shape, lambda at, part=part: doubled(at, part)) for part in parts]
    real, _ = _transformed(b, parts, axis, length, length, 1)
    return _normalised(b, real, [real.shape[n] for n in axes], mode)
