"""Steps that multiply matrices, convolve and pool."""

from math import inf, prod

from fuzzing.arithmetic import as_float, scaled_down, side_operand
from fuzzing.builder import FLOATS, Dim, typed
from fuzzing.views import padded

_WIDER = {"f16": "f32", "bf16": "f32", "i8": "i32"}


def _sum_type(b, element):
    return b.pick(element, _WIDER.get(element, element), _WIDER.get(element, element))


def _weights(b, shape, element, terms):
    return b.partner(shape, element, max(1, terms) ** -0.5)


def _named(b, name, inputs, init, attributes=""):
    text = f"linalg.{name} {attributes} ins({typed(inputs)}) outs({typed([init])}) -> RESULT"
    return b.like(init, text)


def _finished(b, y, element):
    """Perhaps with a bias, a ReLU and a cast back to the operands' type."""
    if b.chance(0.3):
        y = b.apply("add", y, side_operand(b, y, share=0.4))
    if b.chance(0.2):
        y = b.apply("maximumf" if y.element in FLOATS else "maxsi", y, 0)
    return b.cast(y, element) if b.chance(0.5) else y


def einsum(b, x):
    """Any dimensions are summed, shared as a batch, or kept. `x` may be either factor."""
    x = as_float(b, x).at() if x.element == "i1" else x
    depth = b.some(x.indices, 0.3) or list(x.indices[-1:])
    batch = b.some([loop for loop in x.indices if loop not in depth], 0.25)
    sizes = {loop: x.shape[loop] for loop in batch + depth}
    terms = prod(x.shape[loop] for loop in depth)
    for loop in range(x.rank, x.rank + b.pick(0, 1, 1, 1, 2)):
        columns = prod(size for each, size in sizes.items() if each >= x.rank)
        widest = max(prod(sizes.values()) // 4, x.size // max(1, terms) * columns)
        sizes[loop] = b.new_size(widest)
    loops = b.shuffled(sizes, 0.5)
    other = _weights(b, [sizes[loop] for loop in loops], x.element, terms).at(loops)
    y = b.contract(x, other, depth, b.pick(0, 0, None), _sum_type(b, x.element))
    return _finished(b, y, x.element)


def matmul(b, x):
    """A chain of named products."""
    if not 1 <= x.rank <= 3 or x.element == "i1":
        return None
    name = ("vecmat", "matmul", "batch_matmul")[x.rank - 1]
    for _ in range(b.pick(1, 1, 2)):
        *rows, depth = x.shape
        batch = rows[:-1]
        columns = b.new_size(max(prod(rows), prod(batch) * depth // 4))
        other = _weights(b, [*batch, depth, columns], x.element, depth)
        extents = dict(enumerate([*b.dims(x)[:-1], b.dim(other, other.rank - 1)]))
        init = b.start(extents, b.pick(0, 0, None), _sum_type(b, x.element))
        y = _finished(b, _named(b, name, [x, other], init), x.element)
        x = y.at()
    return x


def _slide(b, x, axes, fill):
    """Pads `x`, and gives each axis's taps, stride, dilation and number of positions."""
    usual = b.chance(0.3 if x.size < 2000 else 0.6)
    amounts, windows = [(Dim(0), Dim(0))] * x.rank, []
    for axis in axes:
        taps, stride, dilation = b.pick(1, 2, 3, 3, 5), b.pick(1, 1, 2, 3), b.pick(1, 1, 1, 2)
        low, high = b.pick((0, 0), (1, 1), (0, 1), (2, 1))
        if usual:
            taps, stride, dilation, low, high = 3, 1, 1, 1, 1
        span = (taps - 1) * dilation + 1
        high = max(high, span - x.shape[axis] - low)
        amounts[axis] = Dim(low), Dim(high)
        windows.append((taps, stride, dilation, low + high - span))
    source = padded(b, x, amounts, fill) if any(map(any, map(_sizes, amounts))) else x
    found = []
    for axis, (taps, stride, dilation, growth) in zip(axes, windows, strict=True):
        dim = b.dim(x, axis)
        name = dim.name
        if name:
            grown = b.op("addi", b.scalar(dim, "index"), growth)
            name = b.op("addi", b.op("floordivsi", grown, stride), 1).name
        found.append((taps, stride, dilation, Dim((dim.size + growth) // stride + 1, name)))
    return source, *zip(*found, strict=True)


def _sizes(dims):
    return [dim.size for dim in dims]


def _window_attributes(strides, dilations):
    kind = f"tensor<{len(strides)}xi64>"
    return (
        f"{{dilations = dense<{list(dilations)}> : {kind}, "
        f"strides = dense<{list(strides)}> : {kind}}}"
    )


def window(b, x):
    """A convolution or pool as a generic. Other dimensions are channels, groups or the batch."""
    if not x.rank or x.element == "i1":
        return None
    axes = b.shuffled(x.indices)[: b.pick(1, 2)]
    is_max = x.element in FLOATS and x.size and b.chance(0.25)
    source, taps, strides, dilations, positions = _slide(b, x, axes, -4 if is_max else 0)
    indices, extents, sizes = list(x.indices), b.extents(x), {}
    for n, axis in enumerate(axes):
        tap = x.rank + 1 + n
        indices[axis] = f"{{{axis}}} * {strides[n]} + {{{tap}}} * {dilations[n]}"
        extents[axis], sizes[tap] = positions[n], taps[n]
    source, over = source.at(indices), list(sizes)
    if is_max:
        shape = b.empty(list(map(Dim, taps)), x.element).at(over)
        inits = [b.start(extents, -inf, x.element)]
        return b.generic([source, shape], inits, lambda a, _, most: b.op("maximumf", most, a))[0]
    others = b.some([loop for loop in x.indices if loop not in axes], 0.7)
    sizes |= {loop: x.shape[loop] for loop in others}
    over += b.some(others, 0.7)
    terms = prod(sizes[loop] for loop in over)
    if b.chance(0.8):
        kept = prod(dim.size for loop, dim in extents.items() if loop not in over)
        sizes[x.rank] = b.new_size(max(kept, prod(sizes.values()) // 4))
        extents[x.rank] = Dim(sizes[x.rank])
    loops = b.shuffled(sizes)
    weights = _weights(b, [sizes[loop] for loop in loops], x.element, terms).at(loops)
    y = b.contract(source, weights, over, b.pick(0, None), _sum_type(b, x.element), extents)
    return _finished(b, y, x.element)


def named_window(b, x):
    """Convolutions, depthwise ones and pools, as exporters name them."""
    if x.rank != 4 or x.element == "i1":
        return None
    form = "nchw" if x.shape[1] > x.shape[3] else "nhwc"
    kind = b.pick("conv", "conv", "conv", "depthwise", "sum", "max")
    axes, channel = ([2, 3], 1) if form == "nchw" else ([1, 2], 3)
    source, taps, strides, dilations, positions = _slide(b, x, axes, 0)
    extents = b.extents(x) | dict(zip(axes, positions, strict=True))
    channels, element, start = x.shape[channel], _sum_type(b, x.element), b.pick(0, 0, None)
    if kind == "conv":
        filters = b.new_size(max(x.size // max(1, channels), channels * prod(taps) // 4))
        name, shape = b.pick(
            ("fhwc", [filters, *taps, channels]), ("hwcf", [*taps, channels, filters])
        )
        if form == "nchw":
            name, shape = "fchw", [filters, channels, *taps]
        name, extents[channel] = f"conv_2d_{form}_{name}", Dim(filters)
        other = _weights(b, shape, x.element, channels * prod(taps))
    elif kind == "depthwise":
        name = f"depthwise_conv_2d_{form}_{form[1:]}"
        shape = [channels, *taps] if form == "nchw" else [*taps, channels]
        other = _weights(b, shape, x.element, prod(taps))
    else:
        name, element = f"pooling_{form}_{kind}", x.element
        other = b.empty(list(map(Dim, taps)), x.element)
    init = b.start(extents, start, element)
    y = _named(b, name, [source, other], init, _window_attributes(strides, dilations))
    return _finished(b, scaled_down(b, y, prod(taps)), x.element)


STEPS = (einsum, einsum, matmul, window, named_window)
