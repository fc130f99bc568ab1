"""Turns a checked kernel into a function: dense steps as they are, and ragged ones in maps."""

from collections.abc import Iterator, Sequence
from functools import partial

from xdsl.dialects import arith, cf, func, tensor
from xdsl.dialects.builtin import (
    DYNAMIC_INDEX,
    ArrayAttr,
    DictionaryAttr,
    StringAttr,
    TensorType,
    i64,
)
from xdsl.ir import Attribute, Block, Region, SSAValue

from layline.dialects import nn, ragged
from layline.parser.kernel_language import terms
from layline.parser.kernel_language.declarations import (
    DECLARED,
    Formula,
    Size,
    Tensor,
    is_ragged,
    show,
    stored_dims,
)
from layline.parser.kernel_language.kernels import Kernel
from layline.parser.kernel_language.steps import COMBINERS, Step, identity
from layline.parser.kernel_language.terms import Index, Term
from layline.parser.kernel_language.writing import INDEX, Body, Extent, Writer, dynamic, type_of

_SIZE_OPS = {"+": "arith.addi", "-": "arith.subi", "*": "arith.muli", "//": "arith.floordivsi"}
_NORMS = {"layer_norm": nn.LayerNormOp, "rms_norm": nn.RmsNormOp}


def emit_kernel(kernel: Kernel) -> func.FuncOp:
    outer = _Function(kernel)
    groups = _groups(kernel.steps)
    last_read = {t: n for n, group in enumerate(groups) for s in group for t, _ in _reads(s)}
    last_read |= dict.fromkeys(kernel.results, len(groups))
    for number, group in enumerate(groups):
        outer.location = group[0].node.location
        if group[0].batch is None:
            outer.emit(group[0])
        elif kept := [s.result for s in group if last_read.get(s.result, 0) > number]:
            _Map(outer, group, kept)
    outer.location = kernel.node.location
    results = [outer.values[result] for result in kernel.results]
    outer.add(func.ReturnOp(*results))
    types = (outer.block.arg_types, [result.type for result in results])
    function = func.FuncOp(kernel.node.text, types, Region(outer.block))
    function.arg_attrs, function.res_attrs = (
        ArrayAttr(DictionaryAttr({DECLARED: StringAttr(str(each))}) for each in tensors)
        for tensors in (kernel.parameters, kernel.results)
    )
    function.location = kernel.node.location
    return function


def _reads(step: Step) -> Iterator[tuple[Tensor, Term]]:
    return ((part.tensor, part) for part in step.value.walk() if part.tensor)


def _takes_slice(read: Term, batch: Index | None) -> bool:
    """Whether the first subscript is the number of the slice, over the whole dimension."""
    if batch is None or read.tensor is None or not read.operands:
        return False
    return read.operands[0].index is batch and read.tensor.shape[0] == batch.size


def _groups(steps: Sequence[Step]) -> list[list[Step]]:
    """Dense steps alone, and runs of ragged steps that each slice can take by itself."""
    groups: list[list[Step]] = []
    run: list[Step] = []
    made: set[Tensor] = set()
    for step in steps:
        waits = any(t in made and not _takes_slice(part, step.batch) for t, part in _reads(step))
        if run and (waits or (step.batch and step.batch.size != run[0].indices[0].size)):
            groups.append(run)
            run, made = [], set()
        if step.batch is None:
            groups.append([step])
        else:
            run.append(step)
            made.add(step.result)
    return [*groups, run] if run else groups


class _Level(Writer):
    """A block in which steps are computed: the function's, or a map's."""

    def __init__(self, block: Block, kernel: Kernel) -> None:
        super().__init__(block, kernel.node.location)
        self.kernel = kernel
        self.values: dict[Tensor, SSAValue] = {}

    def extent(self, size: Size) -> Extent:
        raise NotImplementedError

    def source(self, read: Term, batch: Index | None) -> tuple[SSAValue, list[tuple[Term, Size]]]:
        """The tensor to take an element from, and each of its subscripts with the size there."""
        raise NotImplementedError

    def emit(self, step: Step) -> None:
        self.location = step.node.location
        own = [index for index in step.indices if index is not step.batch]
        summed = step.over if step.kind in COMBINERS else ()
        loops = {index: loop for loop, index in enumerate((*own, *summed))}
        element = step.value.element
        result = self.empty([self.extent(index.size) for index in own], element)

        def compute(value: Term, body: Body) -> SSAValue:
            return _Scalars(self, body, step.batch, loops).of(value)

        if summed:
            start = self.generic(result, (), partial(compute, identity(step.kind, element)))
            update = terms.apply(COMBINERS[step.kind], Term("total", element), step.value)
            extents = [self.extent(index.size) for index in summed]
            result = self.generic(start, extents, partial(compute, update))
        else:
            result = self.generic(result, (), partial(compute, step.value))
            axes = sorted(loops[index] for index in step.over)
            if step.kind == "softmax":
                result = self.add(nn.SoftmaxOp(result, axes, zero_masked=True)).result
            elif step.kind:
                result = self.add(_NORMS[step.kind](result, axes, step.epsilon)).result
        result.name_hint = step.result.name
        self.values[step.result] = result


class _Scalars:
    """Writes terms into the body of a generic."""

    def __init__(
        self, level: _Level, body: Body, batch: Index | None, loops: dict[Index, int]
    ) -> None:
        self.level, self.body, self.batch, self.loops = level, body, batch, loops
        self.known: dict[Term, SSAValue] = {}

    def of(self, term: Term) -> SSAValue:
        if term not in self.known:
            self.known[term] = self._write(term)
        return self.known[term]

    def _write(self, term: Term) -> SSAValue:
        body, detail = self.body, term.detail
        if term.kind == "total":
            return body.total
        if isinstance(detail, int | float):
            return body.constant(detail, term.element)
        if isinstance(detail, Index):
            if detail is self.batch:
                return body.cast(self.level.block.args[0], i64)
            return body.position(self.loops[detail])
        if isinstance(detail, Formula):
            return body.cast(body.index(self.level.extent(detail)), i64)
        if isinstance(detail, Tensor):
            return self._read(term, detail)
        operands = [self.of(operand) for operand in term.operands]
        body.location = term.node.location if term.node else self.level.location
        if isinstance(detail, str):
            compare = arith.CmpfOp if term.kind == "arith.cmpf" else arith.CmpiOp
            return body.add(compare(operands[0], operands[1], detail)).result
        return body.op(term.kind, term.element, *operands)

    def _read(self, term: Term, declared: Tensor) -> SSAValue:
        source, subscripts = self.level.source(term, self.batch)
        if declared.dims is None and isinstance(source.owner, Block):
            return source
        loops = [
            self.loops.get(index) if (index := each.index) and index.size == size else None
            for each, size in subscripts
        ]
        if None not in loops:
            return self.body.read(source, [loop or 0 for loop in loops])
        indices = [self.body.cast(self.of(each), INDEX) for each, _ in subscripts]
        self.body.location = term.node.location if term.node else self.level.location
        return self.body.add(tensor.ExtractOp(source, indices, term.element)).result


class _Function(_Level):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__(Block(), kernel)
        self._sizes: dict[Size, SSAValue] = {}
        self._lengths: dict[tuple[Size, Size], SSAValue] = {}
        self._offsets: dict[tuple[SSAValue, ...], ragged.OffsetsOp] = {}
        self._lists = {each.name: each for each in kernel.parameters}
        for each in kernel.parameters:
            self._take(each)
        for each in kernel.parameters:
            self._check(each)

    def _take(self, parameter: Tensor) -> None:
        self.location, block = parameter.node.location, self.block
        shape = [-1] * bool(parameter.fused) + [size for _, size in stored_dims(parameter)]
        static = [n if isinstance(n, int) and n >= 0 else DYNAMIC_INDEX for n in shape]
        element = parameter.element
        type: Attribute = element if parameter.dims is None else TensorType(element, static)
        argument = block.insert_arg(type, len(block.args), self.location)
        self.values[parameter], argument.name_hint = argument, parameter.name
        for axis, size in stored_dims(parameter):
            if isinstance(size, Formula) and size.kind == "symbol" and size not in self._sizes:
                self._sizes[size] = self.add(tensor.DimOp(argument, self.index(axis))).result
                self._sizes[size].name_hint = size.name

    def _check(self, parameter: Tensor) -> None:
        self.location, argument = parameter.node.location, self.values[parameter]
        name = parameter.name

        def require(axis: int, wanted: Extent, message: str) -> None:
            actual = self.add(tensor.DimOp(argument, self.index(axis))).result
            self.add(cf.AssertOp(self.add(arith.CmpiOp(actual, self.index(wanted), "eq")), message))

        for axis, size in stored_dims(parameter):
            if isinstance(size, Formula):
                dim = f"dimension {axis + parameter.fused} of {name}"
                require(axis, self.extent(size), f"{dim} must equal {show(size)}, as elsewhere")
        if parameter.fused:
            message = f"the size of {name} does not match the lengths of its slices"
            require(0, self.storage_shape(parameter)[0], message)

    def extent(self, size: Size) -> Extent:
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            operands = [self.index(self.extent(operand)) for operand in size.operands]
            self._sizes[size] = self.op(_SIZE_OPS[size.kind], INDEX, *operands)
        return self._sizes[size]

    def source(self, read: Term, batch: Index | None) -> tuple[SSAValue, list[tuple[Term, Size]]]:
        assert read.tensor is not None
        return self.values[read.tensor], list(zip(read.operands, read.tensor.shape, strict=True))

    def lengths(self, count: Size, size: Size) -> SSAValue:
        """The list of a ragged size's values."""

        def each(part: Size, body: Body) -> SSAValue:
            if isinstance(part, int) or not is_ragged(part):
                return body.cast(body.index(self.extent(part)), i64)
            if part.kind == "slice":
                return body.position(0)
            if part.kind == "entry":
                entry = body.read(self.values[self._lists[part.name]], [0])
                return entry if entry.type == i64 else body.op("arith.extsi", i64, entry)
            return body.op(_SIZE_OPS[part.kind], i64, *(each(x, body) for x in part.operands))

        if isinstance(size, Formula) and size.kind == "entry":
            return self.values[self._lists[size.name]]
        if (count, size) not in self._lengths:
            init = self.empty([self.extent(count)], i64)
            self._lengths[count, size] = self.generic(init, (), partial(each, size))
        return self._lengths[count, size]

    def packing(self, stored: Tensor) -> tuple[ragged.OffsetsOp | None, list[Extent]]:
        """The table of a tensor's offsets, and the dense sizes by which its entries are scaled."""
        fused = stored.shape[1 : stored.fused + 1]
        lists = tuple(self.lengths(stored.shape[0], size) for size in fused if is_ragged(size))
        if lists and lists not in self._offsets:
            self._offsets[lists] = self.add(ragged.OffsetsOp(lists))
        return self._offsets.get(lists), [self.extent(n) for n in fused if not is_ragged(n)]

    def storage_shape(self, stored: Tensor) -> list[Extent]:
        offsets, scales = self.packing(stored)
        shape = [self.extent(size) for _, size in stored_dims(stored)]
        return [self.product([offsets.total, *scales]), *shape] if offsets else shape


class _Map(_Level):
    """Writes the map for a run of steps. The tensors that are `kept` become its results."""

    def __init__(self, outer: _Function, steps: Sequence[Step], kept: Sequence[Tensor]) -> None:
        self.outer, self.count = outer, steps[0].indices[0].size
        shapes = [outer.storage_shape(each) for each in kept]
        op = ragged.MapOp(
            outer.index(outer.extent(self.count)),
            [size for shape in shapes for size in dynamic(shape)],
            [type_of(shape, each.element) for shape, each in zip(shapes, kept, strict=True)],
        )
        op.index.name_hint = steps[0].indices[0].name
        super().__init__(op.body.block, outer.kernel)
        self._entries: dict[SSAValue, ragged.LookupOp] = {}
        self._slices: dict[tuple[Tensor, bool, tuple[Size, ...]], SSAValue] = {}
        for step in steps:
            self.emit(step)
        for number, each in enumerate(kept):
            self.location = each.node.location
            self.add(ragged.StoreOp(self.values[each], number, self._place(each)))
            outer.values[each], op.results[number].name_hint = op.results[number], each.name
        if self.kernel.schedule != ragged.Schedule():
            op.attributes[ragged.SCHEDULE] = ragged.ScheduleAttr(self.kernel.schedule)
        outer.add(op)

    def _entry(self, table: SSAValue) -> ragged.LookupOp:
        if table not in self._entries:
            self._entries[table] = self.add(ragged.LookupOp(table, self.block.args[0]))
        return self._entries[table]

    def _place(self, stored: Tensor) -> ragged.Place:
        offsets, scales = self.outer.packing(stored)
        if offsets is None:
            return ragged.Place(self.block.args[0])
        return ragged.Place(self.product([self._entry(offsets.table).result, *scales]))

    def extent(self, size: Size) -> Extent:
        if not is_ragged(size):
            return self.outer.extent(size)
        lookup = self._entry(self.outer.lengths(self.count, size))
        if size in self.kernel.along:
            lookup.attributes[ragged.SCHEDULE] = ragged.ScheduleAttr(self.kernel.along[size])
        return lookup.result

    def source(self, read: Term, batch: Index | None) -> tuple[SSAValue, list[tuple[Term, Size]]]:
        stored = read.tensor
        assert stored is not None
        is_slice = _takes_slice(read, batch) or stored.fused > 0
        subscripts = list(zip(read.operands, stored.shape, strict=True))[is_slice:]
        if stored in self.values:
            return self.values[stored], subscripts
        # A ragged index that reads the start of a dense dimension sees just that much of it.
        sizes = tuple(
            each.index.size if each.index and each.index.batch and dim >= stored.fused else size
            for dim, (each, size) in enumerate(subscripts)
        )
        whole = self.outer.values[stored]
        if is_slice or sizes != stored.shape:
            if (key := (stored, is_slice, sizes)) not in self._slices:
                place = self._place(stored) if is_slice else ragged.Place(self.index(0))
                shape = [self.extent(size) for size in sizes]
                part = ragged.SliceOp(whole, place, dynamic(shape), type_of(shape, stored.element))
                self._slices[key] = self.add(part).result
            whole = self._slices[key]
        return whole, list(zip((each for each, _ in subscripts), sizes, strict=True))
