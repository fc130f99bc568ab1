"""Bufferizes one function, op by op."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from xdsl.dialects import arith, func, memref, tensor
from xdsl.dialects.builtin import (
    AffineMapAttr,
    ArrayAttr,
    FunctionType,
    IndexType,
    TensorType,
    UnitAttr,
)
from xdsl.dialects.linalg.attrs import IteratorTypeAttr
from xdsl.dialects.linalg.ops import GenericOp, YieldOp
from xdsl.ir import Block, BlockArgument, Operation, OpResult, Region, SSAValue
from xdsl.ir.affine import AffineMap

from layline.dialects import layout, memory
from layline.dialects.diagnostics import error_at
from layline.dialects.layout import Layout, layout_of, with_layout
from layline.dialects.tensor_types import is_tensor, shape_of, tensor_type
from layline.dialects.weights import WeightAttr
from layline.transforms.arguments.stored_arguments import (
    STORED,
    set_argument_attributes,
    state_results,
    stored_types,
    versions_of,
)
from layline.transforms.bufferize.host import Host, Storage, Tensor, buffer_type, with_type
from layline.transforms.bufferize.outlining import Capture, Kernel, Kernels, Role, captures_of
from layline.transforms.bufferize.support import is_compute, is_shape_list, is_view, touches_tensors
from layline.transforms.bufferize.views import check_same_volume, keeps_bytes
from layline.transforms.compute.extents import Dim, Extent, extents_of, groups_of, mixed_list
from layline.transforms.compute.index_builder import Size, folded


def _row_major(type: TensorType) -> TensorType:
    return with_layout(type, Layout.row_major(type.get_num_dims()))


class FunctionBufferizer:
    """Writes a new body. Compute ops move to kernels and scalar ops to the new body."""

    def __init__(self, function: func.FuncOp, kernels: Kernels) -> None:
        self._function, self._kernels = function, kernels
        self._ops = list(function.body.ops)
        self._captures: dict[Operation, list[Capture]] = {
            op: captures_of(op) for op in self._ops if is_compute(op) and op.results
        }
        self._last_reads = self._find_last_reads()
        self._host = Host()
        self._tensors: dict[SSAValue, Tensor] = {}
        self._now = -1
        self._state: dict[int, Tensor] = {}
        """The state argument that each result updates."""
        self._homes: dict[SSAValue, Tensor] = {}
        """The state argument in whose bytes a tensor is best computed."""

    def run(self) -> None:
        function, old = self._function, self._function.body.block
        self._take_arguments(old)
        for position, op in enumerate(self._ops):
            self._now, self._host.location = position, op.location
            self._visit(op)
        function.body.detach_block(old)
        old.erase(safe_erase=False)
        for op in self._host.block.ops:
            if isinstance(op, arith.ConstantOp) and op.result.first_use is None:
                self._host.block.erase_op(op)
        function.body.add_block(self._host.block)
        function.attributes[memory.BUFFERIZED] = UnitAttr()

    def _find_last_reads(self) -> dict[SSAValue, int]:
        """The position of the last op that needs each tensor's elements, through any view."""
        last: dict[SSAValue, int] = {}
        for position, op in reversed(list(enumerate(self._ops))):
            if op in self._captures:
                read = [each.value for each in self._captures[op] if each.role is not Role.SHAPE]
            else:
                read = () if isinstance(op, tensor.DimOp) else op.operands
            for value in read:
                last.setdefault(value, position)
            if is_view(op) or (isinstance(op, tensor.PadOp) and layout.pad_is_view(op)):
                last[op.operands[0]] = max(last[op.operands[0]], last.get(op.results[0], -1))
        return last

    def _bind(self, value: SSAValue, tensor: Tensor) -> None:
        self._tensors[value] = tensor
        if storage := tensor.storage:
            storage.last_read = max(storage.last_read, self._last_reads.get(value, -1))

    def _take_arguments(self, old: Block) -> None:
        host, function = self._host, self._function
        host.location = function.location
        stored, state = stored_types(function, static=True), state_results(function)
        for argument in old.args:
            plain = _row_major(tensor_type(argument)) if is_tensor(argument) else None
            plain = stored.get(argument.index, plain)
            new_type = argument.type if plain is None else buffer_type(plain)
            new = host.block.insert_arg(new_type, argument.index, argument.location)
            new.name_hint = argument.name_hint
            if plain is None:
                argument.replace_all_uses_with(new)
            else:
                self._bind(argument, self._in(host.argument(new, plain), tensor_type(argument)))
        set_argument_attributes(function, {n: {STORED: type} for n, type in stored.items()})
        for number, result in state.items():
            home = self._state[result] = self._tensors[old.args[number]]
            assert home.storage is not None
            home.storage.is_state = True
            self._homes |= dict.fromkeys(versions_of(self._ops[-1].operands[result]), home)

    def _visit(self, op: Operation) -> None:
        match op:
            case func.ReturnOp():
                self._return(op)
            case tensor.EmptyOp():
                self._bind(op.tensor, Tensor(op.tensor.type, self._empty_extents(op), None))
            case arith.ConstantOp(value=value) if is_tensor(op.result):
                if not isinstance(value, WeightAttr):
                    raise error_at(op, "this kind of tensor constant is not supported")
                storage = Storage(with_type(value, tensor_type(op.result)))
                self._bind(op.result, Tensor(tensor_type(op.result), shape_of(op.result), storage))
            case tensor.DimOp():
                op.result.replace_all_uses_with(self._dim(op))
            case tensor.ExtractOp():
                element = self._load(self._tensors[op.tensor], op.indices)
                element.name_hint = op.result.name_hint
                op.result.replace_all_uses_with(element)
            case layout.ConvertOp() if constant := self._packed_constant(op):
                self._bind(op.result, constant)
            case tensor.PadOp() if layout.pad_is_view(op) and self._tensors[op.source].storage:
                source = self._tensors[op.source]
                extents = self._padded(op, source.extents)
                self._bind(op.result, Tensor(op.result.type, extents, source.storage))
            case _ if is_view(op):
                self._bind(op.results[0], self._view(op))
            case _ if op in self._captures:
                results = self._launch(op, self._captures[op])
                for value, result in zip(op.results, results, strict=True):
                    self._bind(value, result)
            case _ if touches_tensors(op):
                if not is_shape_list(op):
                    raise error_at(op, f"'{op.name}' cannot mix tensors and buffers")
            case _:
                op.detach()
                self._host.scalar(op)

    def _empty_extents(self, op: tensor.EmptyOp) -> tuple[Size, ...]:
        sizes = iter(op.dynamic_sizes)
        return tuple(size if size >= 0 else next(sizes) for size in shape_of(op.tensor))

    def _dim(self, op: tensor.DimOp) -> SSAValue:
        extents, sizes = self._tensors[op.source].extents, self._host.sizes
        axis = folded(op.index)
        if isinstance(axis, int) and 0 <= axis < len(extents):
            return sizes.value(extents[axis])
        sizes.check("ult", axis, len(extents), f"the tensor has {len(extents)} dimensions")
        chosen = sizes.value(0)
        for candidate, extent in enumerate(extents):
            is_it = self._host.scalar(arith.CmpiOp(op.index, sizes.value(candidate), "eq"))
            chosen = self._host.scalar(arith.SelectOp(is_it, sizes.value(extent), chosen)).result
        return chosen

    def _load(self, source: Tensor, indices: Sequence[SSAValue]) -> SSAValue:
        for axis, (index, extent) in enumerate(zip(indices, source.extents, strict=True)):
            known = folded(index)
            if not (isinstance(known, int) and isinstance(extent, int) and 0 <= known < extent):
                message = f"the index is out of range for dimension {axis}"
                self._host.sizes.check("ult", index, extent, message)
        buffer = self._host.buffer(self._in(source, _row_major(source.type)), early=True)
        return self._host.scalar(memref.LoadOp.get(buffer, indices)).res

    def _packed_constant(self, op: layout.ConvertOp) -> Tensor | None:
        """The conversion of a constant, made when the constant is loaded."""
        source = self._tensors[op.source]
        held = source.storage and source.storage.contents
        if not isinstance(held, WeightAttr) or held.type != source.type:
            return None
        return Tensor(op.result.type, source.extents, Storage(with_type(held, op.result.type)))

    def _padded(self, op: tensor.PadOp, extents: Sequence[Size]) -> tuple[Size, ...]:
        add = self._host.sizes.add
        low, high = mixed_list(op.static_low, op.low), mixed_list(op.static_high, op.high)
        return tuple(add(n, add(a, b)) for n, a, b in zip(extents, low, high, strict=True))

    def _view(self, op: Operation) -> Tensor:
        source, type = self._tensors[op.operands[0]], tensor_type(op.results[0])
        extents = self._view_extents(op, source.extents)
        if keeps_bytes(op):
            return Tensor(type, extents, source.storage)
        plain = self._in(source, _row_major(source.type))
        return self._in(Tensor(_row_major(type), extents, plain.storage), type)

    def _view_extents(self, op: Operation, old: Sequence[Size]) -> tuple[Size, ...]:
        """The sizes of a view's result, checked against its operand's."""
        sizes, declared = self._host.sizes, shape_of(op.results[0])
        given: Callable[[int], Size] = old.__getitem__
        groups = [([axis], [axis]) for axis in range(len(old))]
        if isinstance(op, tensor.CollapseShapeOp):
            products = [sizes.product(old[axis] for axis in group) for group in groups_of(op)]
            old, given = products, products.__getitem__
            groups = groups[: len(old)]
        elif isinstance(op, tensor.ExpandShapeOp):
            given = mixed_list(op.static_output_shape, op.dynamic_output_shape).__getitem__
            groups = [([axis], group) for axis, group in enumerate(groups_of(op))]
        elif isinstance(op, tensor.ReshapeOp):
            given = partial(self._listed_size, op.shape)
            groups = [(range(len(old)), range(len(declared)))]
        new = tuple(size if size >= 0 else given(axis) for axis, size in enumerate(declared))
        if isinstance(op, tensor.ExpandShapeOp | tensor.ReshapeOp):
            self._host.check_size(Tensor(tensor_type(op.result), new, None))
        for before, after in groups:
            check_same_volume([old[i] for i in before], [new[i] for i in after], sizes, op)
        return new

    def _listed_size(self, shape: SSAValue, axis: int) -> SSAValue:
        if isinstance(shape.owner, tensor.FromElementsOp):
            size = shape.owner.elements[axis]
        else:
            size = self._load(self._tensors[shape], [self._host.sizes.value(axis)])
        if isinstance(size.type, IndexType):
            return size
        return self._host.scalar(arith.IndexCastOp(size, IndexType())).result

    def _in(self, source: Tensor, type: TensorType) -> Tensor:
        """The tensor in the layout of `type`."""
        if source.storage is None or layout_of(source.type) == layout_of(type):
            return replace(source, type=type)
        return self._copy(source, layout_of(type))

    def _copy(self, source: Tensor, target: Layout, into: Storage | None = None) -> Tensor:
        value = Block(arg_types=[source.type]).args[0]
        self._tensors[value] = source
        converts = target != layout_of(source.type)
        op = layout.ConvertOp(value, target) if converts else _identity(value)
        for inner in op.walk():
            inner.location = self._host.location
        return self._launch(op, captures_of(op), None if converts else "copy", into)[0]

    def _launch(
        self,
        op: Operation,
        captures: Sequence[Capture],
        kind: str | None = None,
        into: Storage | None = None,
    ) -> list[Tensor]:
        host, tensors = self._host, self._tensors
        # Scalars may have been replaced since the captures were listed.
        captures = [each._replace(value=each.user.operands[each.operand]) for each in captures]
        for index, each in enumerate(captures):
            if each.value in tensors and tensors[each.value].storage is None:
                captures[index] = each._replace(role=Role.SHAPE)
        kernel, values = self._kernels.outline(
            op, captures, lambda value: host.dynamic_sizes(tensors[value]), kind
        )
        inputs = [tensors.get(value, value) for value in values]
        results: list[Tensor] = []
        for index, value in enumerate(op.results):
            type = tensor_type(value)
            extents = tuple(self._resolve(each, inputs, op) for each in kernel.extents[index])
            storage = into or self._reused(kernel, value, inputs, may_overwrite=kind != "copy")
            storage = storage or host.allocate(type, extents, value.name_hint)
            storage.is_ours = True
            results.append(Tensor(type, extents, storage))
        operands = [host.buffer(each) if isinstance(each, Tensor) else each for each in inputs]
        outputs = [host.buffer(result) for result in results]
        held = [each for each in (*inputs, *results) if isinstance(each, Tensor)]
        sizes = [size for each in held for size in host.dynamic_sizes(each)]
        host.in_order(memory.LaunchOp(kernel.name, operands, outputs, sizes))
        return results

    def _reused(
        self, kernel: Kernel, result: OpResult, inputs: list[Tensor | SSAValue], may_overwrite: bool
    ) -> Storage | None:
        """The input's storage that a result takes over. May replace the input by a copy."""
        storages = [each.storage if isinstance(each, Tensor) else None for each in inputs]
        home = self._homes.get(result)

        def is_dying(index: int) -> bool:
            storage = storages[index]
            if storage is None or storage.last_read > self._now or storages.count(storage) > 1:
                return False
            return bool(home and home.storage is storage) if storage.is_state else storage.is_ours

        if (updated := kernel.updated[result.index]) is None:
            fits = home and home.type == result.type
            if fits and home and home.storage and home.storage.last_read < self._now:
                home.storage.last_read = self._now
                return home.storage
            return next(
                (storages[i] for i in kernel.reusable if may_overwrite and is_dying(i)), None
            )
        destination = inputs[updated]
        assert isinstance(destination, Tensor)
        if not is_dying(updated):
            destination = inputs[updated] = self._copy(destination, layout_of(destination.type))
        return destination.storage

    def _resolve(self, extent: Extent, inputs: Sequence[Tensor | SSAValue], op: Operation) -> Size:
        """What an extent inside a kernel is at one launch."""
        value = extent.tensor if isinstance(extent, Dim) else extent
        if isinstance(value, int):
            return value
        if isinstance(value, BlockArgument):
            given = inputs[value.index]
            if isinstance(given, SSAValue):
                return given
            assert isinstance(extent, Dim)
            return given.extents[extent.axis]
        if isinstance(extent, Dim) and isinstance(source := value.owner, tensor.PadOp):
            sides = ((source.static_low, source.low), (source.static_high, source.high))
            parts = [extents_of(source.source), *(mixed_list(*side) for side in sides)]
            size, low, high = (self._resolve(part[extent.axis], inputs, op) for part in parts)
            return self._host.sizes.add(size, self._host.sizes.add(low, high))
        if isinstance(constant := folded(value), int):
            return constant
        raise error_at(op, f"the size of the result of '{op.name}' is not known before it runs")

    def _return(self, op: func.ReturnOp) -> None:
        host, results = self._host, list[SSAValue]()
        returned: set[Storage | None] = set()
        for position, value in enumerate(op.operands):
            if position in self._state:
                continue
            if (result := self._tensors.get(value)) is None:
                results.append(value)
                continue
            result = self._in(result, _row_major(result.type))
            if (held := result.storage) and (held.is_state or not held.is_ours or held in returned):
                result = self._copy(result, layout_of(result.type))
            returned.add(result.storage)
            results.append(host.buffer(result))
        self._write_state(op)
        host.in_order(func.ReturnOp(*results))
        host.flush()
        types = [result.type for result in results]
        self._function.function_type = FunctionType.from_lists(host.block.arg_types, types)
        if attributes := self._function.res_attrs:
            kept = [each for n, each in enumerate(attributes) if n not in self._state]
            self._function.res_attrs = ArrayAttr(kept)

    def _write_state(self, op: func.ReturnOp) -> None:
        """Copies in the results that could not be computed in place."""
        moves: list[tuple[Tensor, Tensor]] = []
        for position, home in self._state.items():
            new = self._tensors[op.operands[position]]
            if new.storage is None or (new.storage, new.type) == (home.storage, home.type):
                continue
            # Another argument's old value must be saved before that argument is overwritten.
            saved = self._copy(new, layout_of(new.type)) if new.storage.is_state else new
            moves.append((saved, home))
        for new, home in moves:
            self._copy(new, layout_of(home.type), home.storage)


def _identity(source: SSAValue) -> GenericOp:
    type = tensor_type(source)
    body = Block(arg_types=[type.element_type] * 2)
    body.add_op(YieldOp(body.args[0]))
    rank = type.get_num_dims()
    maps = [AffineMapAttr(AffineMap.identity(rank))] * 2
    iterators = [IteratorTypeAttr.parallel()] * rank
    return GenericOp([source], [source], Region(body), maps, iterators, [type])
