"""Models that grow in one way each. Their tensors are tiny, so only the graph's size counts."""

from collections.abc import Callable, Sequence
from functools import reduce
from math import prod
from typing import NamedTuple

Shape = tuple[int | None, ...]
"""None is a dynamic size."""

Sized = Callable[[int], str]
"""Writes the model of a given size."""

WIDTH = 16


class Tensor(NamedTuple):
    name: str
    shape: Shape

    @property
    def type(self) -> str:
        return f"tensor<{'x'.join(str(size or '?') for size in self.shape)}xf32>"


def _listed(values: Sequence[Tensor]) -> str:
    return f"{', '.join(v.name for v in values)} : {', '.join(v.type for v in values)}"


class Function:
    """Writes linalg as an exporter would, with each dynamic size read from an operand."""

    def __init__(self) -> None:
        self.arguments: list[Tensor] = []
        self.lines = [
            "%zero = arith.constant 0.0 : f32",
            "%lowest = arith.constant 0xFF800000 : f32",
        ]

    def argument(self, *shape: int | None) -> Tensor:
        self.arguments.append(Tensor(f"%arg{len(self.arguments)}", shape))
        return self.arguments[-1]

    def value(self, text: str) -> str:
        self.lines.append(f"%v{len(self.lines)} = {text}")
        return f"%v{len(self.lines) - 1}"

    def op(self, shape: Shape, text: str) -> Tensor:
        """`text` is followed by the result's type."""
        return Tensor(self.value(f"{text} {Tensor('', shape).type}"), shape)

    def constant(self, *shape: int) -> Tensor:
        count = prod(shape)
        digits = "".join(f"{(len(self.lines) * 7919 + n) % 2**24:06X}3C" for n in range(count))
        return self.op(shape, f'arith.constant dense<"0x{digits}"> :')

    def map(self, indices: str, body: str, *inputs: Tensor, into: Tensor | None = None) -> Tensor:
        """A generic, with `indices` as in `einsum`. `body` makes %r of %a0, %a1, ... and %out."""
        *reads, written = indices.replace("->", ",").split(",")
        loops = list(dict.fromkeys(written + "".join(reads)))
        if into is None:
            sources = {
                loop: (tensor, axis)
                for read, tensor in zip(reads, inputs, strict=True)
                for axis, loop in enumerate(read)
            }
            into = self._empty([sources[loop] for loop in written])
            if len(loops) > len(written):
                into = self.filled(into, "%lowest" if "maximumf" in body else "%zero")
        maps = (f"affine_map<({', '.join(loops)}) -> ({', '.join(i)})>" for i in (*reads, written))
        kinds = ('"parallel"' if loop in written else '"reduction"' for loop in loops)
        scalars = "".join(f"%a{number}: f32, " for number in range(len(inputs)))
        return self.op(
            into.shape,
            f"linalg.generic {{indexing_maps = [{', '.join(maps)}],"
            f" iterator_types = [{', '.join(kinds)}]}} ins({_listed(inputs)})"
            f" outs({_listed([into])}) {{\n^bb0({scalars}%out: f32):\n{body}\n"
            "linalg.yield %r : f32\n} ->",
        )

    def _empty(self, sources: Sequence[tuple[Tensor, int]]) -> Tensor:
        sizes: list[str] = []
        for tensor, axis in sources:
            if tensor.shape[axis] is None:
                number = self.value(f"arith.constant {axis} : index")
                sizes.append(self.value(f"tensor.dim {tensor.name}, {number} : {tensor.type}"))
        shape = tuple(tensor.shape[axis] for tensor, axis in sources)
        return self.op(shape, f"tensor.empty({', '.join(sizes)}) :")

    def filled(self, like: Tensor, number: str) -> Tensor:
        return self.op(like.shape, f"linalg.fill ins({number} : f32) outs({_listed([like])}) ->")

    def pointwise(self, op: str, *inputs: Tensor, into: Tensor | None = None) -> Tensor:
        loops = "ijkl"[: len(inputs[0].shape)]
        body = f"%r = {op} {', '.join(f'%a{n}' for n in range(len(inputs)))} : f32"
        return self.map(f"{','.join([loops] * len(inputs))}->{loops}", body, *inputs, into=into)

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return self.pointwise("arith.addf", left, right)

    def product(self, indices: str, *factors: Tensor, into: Tensor | None = None) -> Tensor:
        body = "%p = arith.mulf %a0, %a1 : f32\n%r = arith.addf %out, %p : f32"
        return self.map(indices, body, *factors, into=into)

    def linear(self, x: Tensor, into: Tensor | None = None) -> Tensor:
        rows, weights = "ab"[: len(x.shape) - 1], self.constant(x.shape[-1] or 0, WIDTH)
        return self.product(f"{rows}k,kn->{rows}n", x, weights, into=into)

    def over_rows(self, reduction: str, op: str, terms: Tensor, x: Tensor) -> Tensor:
        """`op` of each element of `x` and the reduction of its row of `terms`."""
        total = self.map("bij->bi", f"%r = {reduction} %out, %a0 : f32", terms)
        return self.map("bij,bi->bij", f"%r = {op} %a0, %a1 : f32", x, total)

    def convolution(self, x: Tensor) -> Tensor:
        padded = Tensor("", (*x.shape[:2], 10, 10))
        padded = self.op(
            padded.shape,
            f"tensor.pad {x.name} low[0, 0, 1, 1] high[0, 0, 1, 1] {{\n"
            "^bb0(%i: index, %j: index, %k: index, %l: index):\ntensor.yield %zero : f32\n}"
            f" : {x.type} to",
        )
        filters = self.constant(4, x.shape[1] or 0, 3, 3)
        zeros = self.filled(self.op((1, 4, 8, 8), "tensor.empty() :"), "%zero")
        operands = f"ins({_listed([padded, filters])}) outs({_listed([zeros])})"
        return self.op(zeros.shape, f"linalg.conv_2d_nchw_fchw {operands} ->")

    def concat(self, *parts: Tensor) -> Tensor:
        widths = [part.shape[1] or 0 for part in parts]
        shape = (parts[0].shape[0], sum(widths) if all(widths) else None)
        names, types = _listed(parts).split(" : ")
        return self.op(shape, f"tensor.concat dim(1) {names} : ({types}) ->")

    def text(self, *results: Tensor, header: str = "@main") -> str:
        arguments = ", ".join(f"{tensor.name}: {tensor.type}" for tensor in self.arguments)
        types = ", ".join(tensor.type for tensor in results)
        first = f"func.func {header}({arguments}) -> ({types}) {{"
        return "\n".join([first, *self.lines, f"return {_listed(results)}", "}\n"])


def transformer(
    layers: int, batch: int | None = 2, tokens: int | None = 8, masked: bool = False
) -> str:
    f = Function()
    x = f.argument(batch, tokens, WIDTH)
    mask = f.argument(batch, tokens) if masked else None
    for _ in range(layers):
        scores = f.product("bid,bjd->bij", f.linear(x), f.linear(x))
        if mask:
            scores = f.map("bij,bj->bij", "%r = arith.addf %a0, %a1 : f32", scores, mask)
        powers = f.pointwise(
            "math.exp", f.over_rows("arith.maximumf", "arith.subf", scores, scores)
        )
        weights = f.over_rows("arith.addf", "arith.divf", powers, powers)
        x = f.add(x, f.linear(f.product("bij,bjd->bid", weights, f.linear(x))))
        x = f.over_rows("arith.maximumf", "arith.divf", f.pointwise("math.absf", x), x)
        x = f.add(x, f.linear(f.pointwise("math.tanh", f.linear(x))))
    return f.text(x)


def residual_convolutions(blocks: int) -> str:
    f = Function()
    x = f.argument(1, 4, 8, 8)
    for _ in range(blocks):
        x = f.add(x, f.convolution(f.pointwise("math.tanh", f.convolution(x))))
    return f.text(x)


def _repeated(step: Callable[[Function, Tensor, Tensor], Tensor], rows: int | None = 8) -> Sized:
    """A family that applies `step` to its last result and its argument, again and again."""

    def family(count: int) -> str:
        f = Function()
        x = first = f.argument(rows, WIDTH)
        for _ in range(count):
            x = step(f, x, first)
        return f.text(x)

    return family


def _reshaped_and_back(f: Function, x: Tensor, _: Tensor) -> Tensor:
    groups = f"[[0], [1, 2]] output_shape [8, 4, 4] : {x.type} into"
    y = f.op((8, 4, 4), f"tensor.expand_shape {x.name} {groups}")
    y = f.map("ijk->ikj", "%r = arith.negf %a0 : f32", y)
    return f.op(x.shape, f"tensor.collapse_shape {y.name} [[0], [1, 2]] : {y.type} into")


def _shifted(f: Function, x: Tensor, first: Tensor) -> Tensor:
    """Drops a column at one end and appends one at the other."""

    def columns(source: Tensor, start: int, count: int) -> Tensor:
        where = f"[0, {start}] [8, {count}] [1, 1]"
        return f.op((8, count), f"tensor.extract_slice {source.name}{where} : {source.type} to")

    return f.concat(columns(x, 1, WIDTH - 1), columns(f.pointwise("math.tanh", first), 0, 1))


def _growing_sequence(count: int) -> str:
    """As a decoder's cache grows. Every size is a sum of the one before."""
    f = Function()
    x, step = f.argument(8, None), f.argument(8, None)
    for _ in range(count):
        x = f.pointwise("math.tanh", f.concat(x, step))
    return f.text(x)


def _padded_again(count: int) -> str:
    f = Function()
    x = f.argument(None, WIDTH)
    for _ in range(count):
        fill = "{\n^bb0(%i: index, %j: index):\ntensor.yield %zero : f32\n}"
        x = f.op(x.shape, f"tensor.pad {x.name} low[1, 0] high[0, 0] {fill} : {x.type} to")
    return f.text(f.pointwise("math.tanh", x))


def _sliced_again(count: int) -> str:
    f = Function()
    x = f.argument(count + 8, WIDTH)
    for rows in reversed(range(8, count + 8)):
        where = f"{x.name}[1, 0] [{rows}, {WIDTH}] [1, 1]"
        x = f.op((rows, WIDTH), f"tensor.extract_slice {where} : {x.type} to")
    return f.text(x)


def _shuffled(f: Function, x: Tensor, _: Tensor) -> Tensor:
    """A transposition and a reshape back, whose factors never agree."""
    turned = f.map("ij->ji", "%r = arith.negf %a0 : f32", x)
    flat = f.op((6 * WIDTH,), f"tensor.collapse_shape {turned.name} [[0, 1]] : {turned.type} into")
    groups = f"[[0, 1]] output_shape [6, {WIDTH}] : {flat.type} into"
    return f.op(x.shape, f"tensor.expand_shape {flat.name} {groups}")


def _size_arithmetic(count: int) -> str:
    f = Function()
    x = f.argument(None, WIDTH)
    zero, two = (f.value(f"arith.constant {number} : index") for number in (0, 2))
    size = rows = f.value(f"tensor.dim {x.name}, {zero} : {x.type}")
    for _ in range(count):
        size = f.value(f"arith.addi {size}, {rows} : index")
        size = f.value(f"arith.divui {size}, {two} : index")
    where = f"{x.name}[0, 0] [{size}, {WIDTH}] [1, 1]"
    return f.text(f.op(x.shape, f"tensor.extract_slice {where} : {x.type} to"))


def _branches(
    join: Callable[[Function, list[Tensor]], Sequence[Tensor]], rows: int | None = 8
) -> Sized:
    """A family of many products of one argument, all alive until `join` takes them."""

    def family(count: int) -> str:
        f = Function()
        x = f.argument(rows, WIDTH)
        return f.text(*join(f, [f.linear(x) for _ in range(count)]))

    return family


def _inserted(f: Function, parts: list[Tensor]) -> list[Tensor]:
    whole = f.op((8 * len(parts), WIDTH), "tensor.empty() :")
    for number, part in enumerate(parts):
        where = f"{whole.name}[{8 * number}, 0] [8, {WIDTH}] [1, 1]"
        whole = f.op(
            whole.shape, f"tensor.insert_slice {part.name} into {where} : {part.type} into"
        )
    return [whole]


def _skip_connections(layers: int, rows: int | None = 8) -> str:
    """A U-Net's shape: the first layer's result is needed last."""
    f = Function()
    saved = [f.argument(rows, WIDTH)]
    for _ in range(layers // 2):
        saved.append(f.linear(saved[-1]))
    return f.text(reduce(lambda x, skipped: f.linear(f.add(x, skipped)), reversed(saved)))


def _densely_connected(layers: int) -> str:
    """As in DenseNet, each layer reads all earlier ones. It starts afresh after eight."""
    f = Function()
    features = [f.argument(8, WIDTH)]
    for _ in range(layers):
        new = f.linear(f.pointwise("math.tanh", f.concat(*features)))
        features = [*features, new] if len(features) < 8 else [new]
    return f.text(features[-1])


def _arguments(count: int) -> str:
    f = Function()
    return f.text(reduce(f.add, [f.argument(None, WIDTH) for _ in range(count)]))


def _functions(count: int) -> str:
    main, callees = Function(), list[str]()
    x = main.argument(8, WIDTH)
    for number in range(count):
        f = Function()
        callees.append(f.text(f.linear(f.argument(8, WIDTH)), header=f"private @f{number}"))
        x = main.op(x.shape, f"func.call @f{number}({x.name}) : ({x.type}) ->")
    return "".join(callees) + main.text(x)


def _nested_calls(depth: int) -> str:
    functions: list[str] = []
    for number in range(depth):
        f = Function()
        x = f.linear(f.argument(8, WIDTH))
        if number + 1 < depth:
            x = f.op(x.shape, f"func.call @f{number + 1}({x.name}) : ({x.type}) ->")
        functions.append(f.text(x, header=f"private @f{number}" if number else "@main"))
    return "".join(functions)


def _long_body(count: int) -> str:
    f = Function()
    steps = [
        f"%s{n + 1} = arith.{'mulf' if n % 2 else 'addf'} %s{n}, %a0 : f32" for n in range(count)
    ]
    body = ["%s0 = math.tanh %a0 : f32", *steps, f"%r = arith.negf %s{count} : f32"]
    return f.text(f.map("ij->ij", "\n".join(body), f.argument(8, WIDTH)))


def _folded_constants(count: int) -> str:
    f = Function()
    constants = [f.constant(8, WIDTH) for _ in range(count)]
    return f.text(f.add(f.argument(8, WIDTH), reduce(f.add, constants)))


def _shared_constants(count: int) -> str:
    f = Function()
    x = f.constant(64, WIDTH)
    for _ in range(count):
        x = f.add(x, f.pointwise("math.tanh", x))
    return f.text(f.add(f.argument(64, WIDTH), x))


def _kernel(statements: Sequence[str]) -> str:
    """`statements` define T1, T2 and so on from T0."""
    ragged = f"f32[b: B, len[b], {WIDTH}]"
    signature = f"len: i64[B], T0: {ragged}, W: f32[{WIDTH}, {WIDTH}]"
    return "\n".join(
        [f"kernel k({signature}) -> T{len(statements)}: {ragged} {{", *statements, "}"]
    )


def _kernel_layers(layers: int) -> str:
    statements: list[str] = []
    for n in range(0, 2 * layers, 2):
        scores = f"sum(d) T{n}[b, i, d] * T{n}[b, j, d]"
        statements += [
            f"P{n}[b, i, j] = softmax(j)({scores})\n"
            f"T{n + 1}[b, i, d] = sum(j) P{n}[b, i, j] * T{n}[b, j, d]",
            f"T{n + 2}[b, i, d] = relu(sum(c) T{n + 1}[b, i, c] * W[c, d])",
        ]
    return _kernel(statements)


def _kernel_statements(count: int) -> str:
    return _kernel([f"T{n + 1}[b, i, d] = T{n}[b, i, d] * W[0, d] + {n}" for n in range(count)])


class Family(NamedTuple):
    text: Sized
    size: int
    """The smaller of the sizes to try."""
    mask: int | None = None


FAMILIES = {
    "transformer": Family(transformer, 6),
    "dynamic-transformer": Family(lambda layers: transformer(layers, None, None), 6),
    "masked-transformer": Family(lambda layers: transformer(layers, None, None, True), 4, mask=1),
    "long-sequence": Family(lambda tokens: transformer(1, 1, tokens), 512),
    "convolutions": Family(residual_convolutions, 16),
    "elementwise-chain": Family(_repeated(lambda f, x, y: f.pointwise("arith.mulf", x, y)), 100),
    "dynamic-chain": Family(_repeated(lambda f, x, _: f.linear(x), None), 50),
    "dynamic-outs-chain": Family(
        _repeated(lambda f, x, y: f.pointwise("arith.mulf", x, y, into=x), None), 100
    ),
    "dynamic-accumulation": Family(_repeated(lambda f, x, y: f.linear(y, into=x), None), 50),
    "shared-terms": Family(_repeated(lambda f, x, _: f.add(x, f.pointwise("arith.negf", x))), 50),
    "reshape-chain": Family(_repeated(_reshaped_and_back), 60),
    "concat-chain": Family(_repeated(_shifted), 20),
    "shuffle-chain": Family(_repeated(_shuffled, 6), 30),
    "slice-chain": Family(_sliced_again, 120),
    "pad-chain": Family(_padded_again, 60),
    "growing-sequence": Family(_growing_sequence, 20),
    "size-arithmetic": Family(_size_arithmetic, 60),
    "results": Family(_branches(lambda f, parts: parts), 50),
    "fan-in": Family(_branches(lambda f, parts: [reduce(f.add, parts)]), 50),
    "dynamic-fan-in": Family(_branches(lambda f, parts: [reduce(f.add, parts)], None), 50),
    "wide-concat": Family(_branches(lambda f, parts: [f.concat(*parts)]), 20),
    "insert-chain": Family(_branches(_inserted), 20),
    "skip-connections": Family(_skip_connections, 50),
    "dynamic-skip-connections": Family(lambda layers: _skip_connections(layers, None), 50),
    "densely-connected": Family(_densely_connected, 16),
    "arguments": Family(_arguments, 50),
    "functions": Family(_functions, 50),
    "nested-calls": Family(_nested_calls, 50),
    "long-body": Family(_long_body, 300),
    "constants": Family(_folded_constants, 100),
    "shared-constants": Family(_shared_constants, 50),
    "kernel-layers": Family(_kernel_layers, 4),
    "kernel-statements": Family(_kernel_statements, 30),
}
