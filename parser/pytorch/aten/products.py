"""Matrix products. Narrow floats are summed in f32."""

from collections.abc import Sequence

from layline.parser.pytorch.aten.pointwise import arithmetic
from layline.parser.pytorch.aten.table import lowers
from layline.parser.pytorch.builder import Builder, Indices, Tensor, loops
from layline.parser.pytorch.scalars import working_dtype
from layline.parser.pytorch.sizes import Size


def contract(
    b: Builder,
    shape: Sequence[Size],
    summed: Sequence[Size],
    left: tuple[Tensor, Indices],
    right: tuple[Tensor, Indices],
    bias: Tensor | None = None,
) -> Tensor:
    """A sum of products in the working type. The loops over `shape` come first."""
    dtype = working_dtype(b.result.dtype)
    start = b.convert(bias, dtype).broadcast(shape) if bias else b.full(shape, 0, dtype)
    return b.fold(
        start,
        summed,
        lambda at, total: total + at.read(*left).to(dtype) * at.read(*right).to(dtype),
    )


def _product(b: Builder, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.matmul` in the working type. Either side may be a vector."""
    shape = b.result.shape
    *kept, depth = loops(len(shape) + 1)
    columns = [kept.pop()] if right.rank > 1 else []
    rows = [kept.pop()] if left.rank > 1 else []
    batch = shape[: len(kept)]
    return contract(
        b,
        shape,
        [left.shape[-1]],
        (left.broadcast(batch + left.shape[-2:]), [*kept, *rows, depth]),
        (right.broadcast(batch + right.shape[-2:]), [*kept, depth, *columns]),
        bias,
    )


@lowers("matmul mm bmm mv dot")
def _matmul(b: Builder, left: Tensor, right: Tensor, *_: object) -> Tensor:
    return b.convert(_product(b, left, right), b.result.dtype)


@lowers("linear")
def _linear(b: Builder, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    transposed = weight.permuted(range(weight.rank)[::-1])
    return b.convert(_product(b, x, transposed, bias), b.result.dtype)


@lowers("bilinear")
def _bilinear(b: Builder, x: Tensor, y: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    shape, width = b.result.shape, y.shape[-1]
    *rows, output, second, first = loops(len(shape) + 2)
    left, right = (x, [*rows, first]), (weight, [output, first, second])
    halfway = contract(b, (*shape, width), x.shape[-1:], left, right)
    left, right = (halfway, [*rows, output, second]), (y, [*rows, second])
    return b.convert(contract(b, shape, [width], left, right, bias), b.result.dtype)


@lowers("addmm addmv baddbmm")
def _addmm(
    b: Builder, bias: Tensor, left: Tensor, right: Tensor, *, beta: Size = 1, alpha: Size = 1
) -> Tensor:
    if alpha == 1 and beta in (0, 1):
        return b.convert(_product(b, left, right, bias if beta else None), b.result.dtype)
    operands = _product(b, left, right), alpha, bias if beta != 0 else 0, beta
    return arithmetic(b, lambda x, alpha, y, beta: x * alpha + y * beta, *operands)
