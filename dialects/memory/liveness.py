"""When each buffer of a function is alive, through views, branches, loops and calls.

Time is the position of an op in the text. A lifetime is one range of it, from a buffer's first use
to its last, counting the uses of everything that may alias it.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from xdsl.dialects import func
from xdsl.dialects.builtin import MemRefType, UnrankedMemRefType, UnregisteredOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import MemoryEffectKind, get_effects

from layline.dialects.memory.symbols import find_symbol

# Ops are known by name, so that a dialect is not imported for a program that does not use it.
_RUN_ONCE = {"scf.if", "scf.index_switch", "scf.execute_region", "affine.if", "memref.alloca_scope"}
_LOOPS = {"scf.for", "scf.while", "affine.for"}
_SEQUENTIAL = _RUN_ONCE | _LOOPS
_VIEWS = {
    "arith.select",
    "memory.view",
    "memref.assume_alignment",
    "memref.cast",
    "memref.collapse_shape",
    "memref.expand_shape",
    "memref.extract_strided_metadata",
    "memref.memory_space_cast",
    "memref.reinterpret_cast",
    "memref.subview",
    "memref.view",
}
_SHAPE_QUERIES = {"memref.dim", "memref.rank"}
_ACCESS_WHILE_RUNNING = {"affine", "linalg", "memory", "memref", "scf", "vector"}
_OUTLAST_THEMSELVES = {"memref.dma_start", "memref.extract_aligned_pointer_as_index"}


def is_buffer(value: SSAValue) -> bool:
    return isinstance(value.type, MemRefType | UnrankedMemRefType)


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


class _Parameter(NamedTuple):
    """What a function does with a buffer that it is given."""

    returned: bool
    retained: bool


_Summaries = dict[Operation, tuple[_Parameter, ...]]


class _Facts:
    """What is known of one value and of all that is derived from it."""

    __slots__ = ("escape", "first", "keeper", "last", "returned")

    def __init__(self) -> None:
        self.first, self.last = 1 << 62, -1
        self.returned = False
        self.keeper: Operation | None = None
        """An op that may go on using the buffer after it has finished."""
        self.escape: Operation | None = None
        """A terminator that passes the buffer to where it cannot be followed."""

    def cover(self, first: int, last: int) -> None:
        self.first, self.last = min(self.first, first), max(self.last, last)

    def absorb(self, other: _Facts) -> bool:
        before = self.first, self.last, self.returned, self.keeper, self.escape
        self.cover(other.first, other.last)
        self.returned |= other.returned
        self.keeper = self.keeper or other.keeper
        self.escape = self.escape or other.escape
        return before != (self.first, self.last, self.returned, self.keeper, self.escape)


class Liveness:
    """The lifetimes of the buffers within `scope`, which is normally a function."""

    def __init__(self, scope: Operation, summaries: _Summaries | None = None) -> None:
        self.scope = scope
        self.ops = list(scope.walk())
        self.position = {op: position for position, op in enumerate(self.ops)}
        self.sources: dict[SSAValue, list[SSAValue]] = {}
        """For each value that may alias others, those that it comes from."""
        self._summaries = {} if summaries is None else summaries
        self._facts: dict[SSAValue, _Facts] = {}
        self._carried: dict[SSAValue, list[Operation]] = {}
        self._end: dict[Operation, int] = {}
        for op in reversed(self.ops):
            self._end.setdefault(op, self.position[op])
            if (parent := op.parent_op()) is not None:
                self._end.setdefault(parent, self._end[op])
        if summaries is None:
            self._summarise_callees()
        for op in self.ops[1:]:
            if buffers := [operand for operand in op.operands if is_buffer(operand)]:
                self._visit(op, buffers)
        self._propagate()

    def uses_of(self, buffer: SSAValue) -> range:
        """From the first use to the last; empty for a buffer that is never used."""
        facts = self._facts_of(buffer)
        return range(facts.first, facts.last + 1) if facts.last >= 0 else range(0)

    def lifetime(self, buffer: SSAValue) -> range:
        """Like `uses_of`, but lasting until the deallocation when an op may keep the buffer."""
        uses = self.uses_of(buffer)
        if self._facts_of(buffer).keeper and (release := self._release_of(buffer)):
            return range(uses.start, max(uses.stop, self.position[release]))
        return uses

    def why_unbounded(self, buffer: SSAValue) -> str | None:
        """Why one range of bytes, for `lifetime`, cannot stand for this allocation."""
        facts = self._facts_of(buffer)
        if facts.returned:
            return "it is returned"
        if facts.escape:
            return f"it is passed on by '{name_of(facts.escape)}'"
        if facts.keeper and not self._release_of(buffer):
            return f"'{name_of(facts.keeper)}' may keep or free it"
        for parent in self.ancestors(buffer.owner):
            if parent.name not in _SEQUENTIAL:
                return f"'{name_of(parent)}' may run its body concurrently"
        return None

    def ancestors(self, inner: Operation | Block) -> Iterator[Operation]:
        """The ops between `inner` and the scope, innermost first."""
        parent = inner.parent_op()
        while parent is not None and parent is not self.scope:
            yield parent
            parent = parent.parent_op()

    def _release_of(self, buffer: SSAValue) -> Operation | None:
        users = (use.operation for use in buffer.uses)
        block = _block_of(buffer)
        return next(
            (op for op in users if op.name == "memref.dealloc" and op.parent is block), None
        )

    def _facts_of(self, value: SSAValue) -> _Facts:
        if value not in self._facts:
            self._facts[value] = _Facts()
        return self._facts[value]

    def _visit(self, op: Operation, buffers: list[SSAValue]) -> None:
        if op.name in _SHAPE_QUERIES or op.name == "memref.dealloc":
            return
        for buffer in buffers:
            self._use(buffer, op)
        if op.name in _VIEWS:
            self._alias(buffers, op.results)
        elif op.name in _LOOPS:
            self._pass_on(op.operands, _loop_inputs(op))
        elif isinstance(op, func.CallOp):
            self._visit_call(op)
        elif isinstance(op, func.ReturnOp):
            for buffer in buffers:
                self._facts_of(buffer).returned = True
        elif op.successors or (op.next_op is None and not _accesses_while_running(op, buffers)):
            self._visit_terminator(op, buffers)
        elif not _accesses_while_running(op, buffers):
            for buffer in buffers:
                self._facts_of(buffer).keeper = op

    def _use(self, buffer: SSAValue, user: Operation) -> None:
        facts, home = self._facts_of(buffer), _block_of(buffer)
        if user.name not in _VIEWS:
            facts.cover(self.position[user], self._end[user])
        # Control may come back to the use from anywhere in a loop that the buffer outlives.
        inner = user
        while inner.parent is not home and (parent := inner.parent_op()) is not None:
            if (
                parent is self.scope
                and parent.regions[0].first_block is parent.regions[0].last_block
            ):
                break
            region = inner.parent_region()
            assert region is not None
            if parent.name not in _RUN_ONCE or region.first_block is not region.last_block:
                facts.cover(self.position[parent], self._end[parent])
            if parent is self.scope or (home is not None and home.parent is region):
                break
            if (
                parent.name not in _SEQUENTIAL
                and parent.dialect_name() not in _ACCESS_WHILE_RUNNING
            ):
                facts.keeper = parent
            inner = parent

    def _alias(self, sources: Sequence[SSAValue], derived: Iterable[SSAValue]) -> None:
        for value in filter(is_buffer, derived):
            self.sources.setdefault(value, []).extend(sources)

    def _pass_on(self, values: Sequence[SSAValue], targets: Iterable[Sequence[SSAValue]]) -> None:
        """Aliases each of `targets` to `values`; what leads either list is a bound or a flag."""
        for target in targets:
            for value, derived in zip(reversed(values), reversed(target), strict=False):
                self._alias([value], [derived])

    def _visit_terminator(self, op: Operation, buffers: list[SSAValue]) -> None:
        parent = op.parent_op()
        assert parent is not None
        if op.successors or parent.name not in _SEQUENTIAL:
            for buffer in buffers:
                self._facts_of(buffer).escape = op
        elif parent.name in _RUN_ONCE:
            self._pass_on(op.operands, [parent.results])
        else:
            following = _loop_inputs(parent)
            if op.name == "scf.condition":
                following = [parent.regions[1].block.args, parent.results]
            self._pass_on(op.operands, following)
            for buffer in buffers:
                self._carried.setdefault(buffer, []).append(op)

    def _visit_call(self, call: func.CallOp) -> None:
        callee = find_symbol(call, call.callee.string_value())
        parameters = self._summaries.get(callee, ()) if callee else ()
        for index, operand in enumerate(call.operands):
            if is_buffer(operand):
                if index >= len(parameters) or parameters[index].retained:
                    self._facts_of(operand).keeper = call
                elif parameters[index].returned:
                    self._alias([operand], call.results)

    def _propagate(self) -> None:
        # A buffer that one iteration makes and hands to the next exists twice at once.
        for value, terminators in self._carried.items():
            for terminator in terminators:
                loop = terminator.parent_op()
                assert loop is not None
                for origin in self.origins(value, within=loop):
                    if origin not in self.sources:
                        self._facts_of(origin).escape = terminator
        pending = list(self.sources)
        while pending:
            value = pending.pop()
            for source in self.sources.get(value, ()):
                if self._facts_of(source).absorb(self._facts_of(value)):
                    pending.append(source)

    def origins(self, value: SSAValue, within: Operation | None = None) -> list[SSAValue]:
        """`value` and all that it may come from, as far as they are defined inside `within`."""
        found, pending = dict[SSAValue, None](), [value]
        while pending:
            value = pending.pop()
            block = _block_of(value)
            if value not in found and block and (within or self.scope).is_ancestor(block):
                found[value] = None
                pending += self.sources.get(value, ())
        return list(found)

    def _summarise_callees(self) -> None:
        for callee in callees_first(callees_of(self.scope)):
            inner = Liveness(callee, self._summaries)
            releases = (op for op in inner.ops if op.name == "memref.dealloc")
            freed = {value for op in releases for value in inner.origins(op.operands[0])}
            self._summaries[callee] = tuple(
                _Parameter(facts.returned, bool(facts.keeper or facts.escape or argument in freed))
                for argument, facts in ((arg, inner._facts_of(arg)) for arg in callee.args)
            )


def callees_of(scope: Operation) -> Iterator[func.FuncOp]:
    """The functions with a body that `scope` calls."""
    for op in scope.walk():
        if isinstance(op, func.CallOp):
            callee = find_symbol(op, op.callee.string_value())
            if isinstance(callee, func.FuncOp) and not callee.is_declaration:
                yield callee


def callees_first(functions: Iterable[func.FuncOp]) -> list[func.FuncOp]:
    """`functions` and all that they call, each after its callees unless they are recursive."""
    order, seen = list[func.FuncOp](), set[func.FuncOp]()
    stack: list[tuple[func.FuncOp | None, Iterator[func.FuncOp]]] = [(None, iter(functions))]
    while stack:
        caller, callees = stack[-1]
        if (callee := next((f for f in callees if f not in seen), None)) is not None:
            seen.add(callee)
            stack.append((callee, callees_of(callee)))
            continue
        stack.pop()
        if caller is not None:
            order.append(caller)
    return order


def _block_of(value: SSAValue) -> Block | None:
    return value.owner if isinstance(value.owner, Block) else value.owner.parent


def _loop_inputs(loop: Operation) -> list[Sequence[SSAValue]]:
    """Where the values that start an iteration arrive."""
    arguments = loop.regions[0].block.args
    return [arguments] if loop.name == "scf.while" else [arguments, loop.results]


def _accesses_while_running(op: Operation, buffers: Sequence[SSAValue]) -> bool:
    """Whether the op is done with its buffers when it finishes, and has not freed them."""
    if op.name in _OUTLAST_THEMSELVES or op.name.endswith(("yield", "condition", "return")):
        return False
    if any(map(is_buffer, op.results)):
        return False
    if op.name in ("memref.store", "affine.store") and op.operands[0] in buffers:
        return False
    if op.dialect_name() in _ACCESS_WHILE_RUNNING:
        return True
    effects = get_effects(op)
    kinds = {effect.kind for effect in effects or ()}
    return bool(kinds) and kinds <= {MemoryEffectKind.READ, MemoryEffectKind.WRITE}
