"""Complex tensors, each held as two real ones. Inputs and results must be real."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.fx.node import map_aggregate

from layline.parser.pytorch.aten import views
from layline.parser.pytorch.aten.pointwise import arithmetic, hypot
from layline.parser.pytorch.aten.table import COMPLEX_LOWERINGS, LOWERINGS, lowers
from layline.parser.pytorch.builder import Builder, Operand, Tensor
from layline.parser.pytorch.scalars import Scalar, UnsupportedError

lowers_complex = partial(lowers, table=COMPLEX_LOWERINGS)
"""Such a lowering finds the type of a complex result's parts in `Builder.results`."""


@dataclass(frozen=True)
class Complex:
    real: Tensor
    imag: Tensor


def _parts(b: Builder, x: Any) -> tuple[Operand, Operand]:
    if isinstance(x, Complex | complex):
        return x.real, x.imag
    return x, b.full(x.shape, 0, x.dtype) if isinstance(x, Tensor) else 0


def _of_each_part(name: str, b: Builder, *args: Any, **kwargs: Any) -> Any:
    def lowered(number: int) -> Any:
        def part(x: Any) -> Any:
            return _parts(b, x)[number] if isinstance(x, Complex | Tensor) else x

        return LOWERINGS[name](b, *map_aggregate(args, part), **kwargs)

    if (real := lowered(0)) is NotImplemented or not b.gives_complex:
        return real
    imag = lowered(1)
    return (
        list(map(Complex, real, imag, strict=True))
        if isinstance(real, list)
        else Complex(real, imag)
    )


def _at_indices(name: str, b: Builder, x: Complex, *args: Any, **kwargs: Any) -> Complex:
    return Complex(*(LOWERINGS[name](b, part, *args, **kwargs) for part in (x.real, x.imag)))


def _zero_pad(name: str, b: Builder, x: Complex, *args: Any) -> Any:
    return NotImplemented if args[-1] else _of_each_part(name, b, x, *args)


_VIEWS = [name for name, lowering in LOWERINGS.items() if lowering.__module__ == views.__name__]
_LINEAR = "sum mean cumsum neg flip diagonal zeros zeros_like new_zeros empty empty_like new_empty"
for _wrapper, _names in (
    (_of_each_part, [*_VIEWS, *_LINEAR.split()]),
    (_at_indices, ["index", "index_select", "gather"]),
    (_zero_pad, ["pad", "constant_pad_nd"]),
):
    COMPLEX_LOWERINGS.update({name: partial(_wrapper, name) for name in _names})


@lowers_complex("copy")
def _copy(b: Builder, _: Any, source: Any, *__: Any) -> Complex | Tensor:
    converted = _to(b, source)
    if isinstance(converted, Tensor):
        return converted.broadcast(b.result.shape)
    return Complex(*(part.broadcast(b.result.shape) for part in _parts(b, converted)))


@lowers_complex("to _to_copy type_as prims.convert_element_type")
def _to(b: Builder, x: Any, *_: Any, **__: Any) -> Complex | Tensor:
    real, imag = _parts(b, x)
    if b.gives_complex:
        return Complex(b.convert(real, b.result.dtype), b.convert(imag, b.result.dtype))
    if not b.result.dtype.is_floating_point:
        raise UnsupportedError(f"a complex tensor cannot become one of {b.result.dtype}")
    return b.convert(real, b.result.dtype)


@lowers_complex("real")
def _real(b: Builder, x: Complex) -> Tensor:
    return x.real


@lowers_complex("imag")
def _imag(b: Builder, x: Complex) -> Tensor:
    return x.imag


@lowers_complex("view_as_real view_as_real_copy")
def _view_as_real(b: Builder, x: Complex) -> Tensor:
    return LOWERINGS["stack"](b, [x.real, x.imag], -1)


@lowers_complex("view_as_complex view_as_complex_copy")
def _view_as_complex(b: Builder, x: Tensor) -> Complex:
    return Complex(*(b.reshape(b.slice(x, x.rank - 1, n, 1), b.result.shape) for n in (0, 1)))


_Pair = tuple[Scalar, Scalar]


def _quotient(p: Scalar, q: Scalar, r: Scalar, s: Scalar) -> _Pair:
    scale = abs(r).maximum(abs(s))  # Keeps the squares in range.
    r, s = r / scale, s / scale
    norm = (r * r + s * s) * scale
    return (p * r + q * s) / norm, (q * r - p * s) / norm


def _polar(length: Scalar, angle: Scalar) -> _Pair:
    return length * angle.call("math.cos"), length * angle.call("math.sin")


_ELEMENTWISE: dict[str, Callable[..., _Pair | Scalar]] = {
    "add": lambda p, q, r, s: (p + r, q + s),
    "sub": lambda p, q, r, s: (p - r, q - s),
    "mul": lambda p, q, r, s: (p * r - q * s, p * s + q * r),
    "div true_divide": _quotient,
    "conj _conj conj_physical _conj_physical": lambda p, q: (p, -q),
    "exp": lambda p, q: _polar(p.call("math.exp"), q),
    "complex": lambda real, _, imag, __: (real, imag),
    "polar": lambda length, _, angle, __: _polar(length, angle),
    "abs": hypot,
    "angle": lambda p, q: q.call("math.atan2", p),
}


def _elementwise(function: Callable[..., Any], b: Builder, *args: Any, **options: Any) -> Any:
    if options.get("alpha", 1) != 1 or args[2:] not in ((), (1,)):
        raise UnsupportedError("alpha is not supported with complex tensors")
    operands = [part for x in args[:2] for part in _parts(b, x)]
    if not b.gives_complex:
        return arithmetic(b, function, *operands)
    return Complex(*(arithmetic(b, lambda *xs, n=n: function(*xs)[n], *operands) for n in (0, 1)))


for _key, _function in _ELEMENTWISE.items():
    lowers_complex(_key)(partial(_elementwise, _function))


@lowers_complex("matmul mm bmm mv")
def _matmul(b: Builder, x: Complex, y: Complex) -> Complex:
    products = [LOWERINGS["matmul"](b, p, q) for p in _parts(b, x) for q in _parts(b, y)]
    real = arithmetic(b, Scalar.__sub__, products[0], products[3])
    return Complex(real, arithmetic(b, Scalar.__add__, products[1], products[2]))
