"""Verification that finds uses before definitions, and reports one located error."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from xdsl.dialects.builtin import FunctionType, ModuleOp, StringAttr, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.traits import IsolatedFromAbove, IsTerminator, NoTerminator
from xdsl.utils.exceptions import VerifyException

from layline.dialects.diagnostics import error_at
from layline.dialects.upstream import structured, tensor
from layline.errors import LaylineError

# Ops built from xDSL's own classes are held to the corrected rules too.
_CORRECTED: dict[type, type[IRDLOperation]] = {
    op.__mro__[1]: op for op in (*structured.OPS, *tensor.OPS) if op.__mro__[1].__dict__.get("name")
}
_CONTEXT_FREE = ("arith.", "math.", "tensor.")


def op_name(op: Operation) -> str:
    """An unregistered op's name is one of its attributes."""
    return getattr(op.attributes.get("op_name__"), "data", op.name)


def describe_failure(error: Exception) -> str:
    """An exception from xDSL, as one line."""
    text = " ".join(str(error).split())[:1000]
    return text if isinstance(error, VerifyException) else f"is malformed: {text or repr(error)}"


@contextmanager
def _blaming(op: Operation) -> Iterator[None]:
    try:
        yield
    except LaylineError as error:
        raise (error if error.location else error_at(op, error.message)) from None
    except Exception as error:  # Verifiers meet malformed ops with all kinds of exception.
        raise error_at(op, f"'{op_name(op)}' op {describe_failure(error)}") from None


class _Verifier:
    def __init__(self) -> None:
        self.visible = set[SSAValue]()
        self.verified = set[Hashable]()
        self.signatures: dict[Operation, dict[str, Attribute | None]] = {}

    def check_op(self, op: Operation) -> None:
        for number, operand in enumerate(op._operands):
            if operand not in self.visible:
                message = f"'{op_name(op)}' op uses operand {number} where it is not defined"
                raise error_at(op, message)
        if op.regions:
            outside = self.visible
            if op.has_trait(IsolatedFromAbove, value_if_unregistered=False):
                self.visible = set()
            for region in op.regions:
                self.check_region(op, region)
            self.visible = outside
            if isinstance(op, ModuleOp):
                _check_symbols(op)
        elif op.name.startswith(_CONTEXT_FREE):
            # The parser shares equal types and attributes, so most ops repeat an earlier one.
            key = (
                type(op),
                *[id(value.type) for value in (*op._operands, *op.results)],
                len(op.results),
                *[(name, id(value)) for name, value in op.properties.items()],
            )
            if key in self.verified and not op._successors:
                return
            self.verified.add(key)
        elif isinstance(op, CallOp) and self.is_sound_call(op):
            return
        with _blaming(op):
            if op._successors:
                _check_branch(op)
            _CORRECTED.get(type(op), type(op)).verify_(op)  # pyright: ignore[reportArgumentType]
            if check := tensor.CHECKS.get(op.name):
                check(op)

    def is_sound_call(self, call: CallOp) -> bool:
        """A short cut, since xDSL searches the whole module at each call."""
        module = call.parent_op()
        while module is not None and not isinstance(module, ModuleOp):
            module = module.parent_op()
        callee = call.properties.get("callee")
        if module is None or not isinstance(callee, SymbolRefAttr) or len(call.properties) > 1:
            return False
        if module not in self.signatures:
            self.signatures[module] = {
                getattr(op.properties.get("sym_name"), "data", ""): op.properties.get(
                    "function_type"
                )
                for op in module.regions[0].blocks[0].ops
                if isinstance(op, FuncOp)
            }
        signature = FunctionType.from_lists(call.operand_types, call.result_types)
        return self.signatures[module].get(callee.string_value()) == signature

    def check_region(self, parent: Operation, region: Region) -> None:
        blocks = list(region.blocks)
        for block, is_entering in _scopes(blocks):
            if is_entering:
                self.visible.update(block.args)
                for op in block.ops:
                    self.check_op(op)
                    self.visible.update(op.results)
                if len(blocks) > 1 or not parent.has_trait(NoTerminator):
                    _check_terminated(parent, block)
            else:
                self.visible.difference_update(block.args, *(op.results for op in block.ops))


def _scopes(blocks: Sequence[Block]) -> Iterator[tuple[Block, bool]]:
    """Enters each block, and leaves it after those that it dominates.

    Dead blocks are dominated by every other, so they come last and see everything before them.
    """
    if len(blocks) < 2:
        yield from ((block, is_entering) for block in blocks for is_entering in (True, False))
        return
    import networkx as nx  # xDSL's own analysis takes quadratic time and memory.

    flow = nx.DiGraph({b: list(b.last_op.successors) if b.last_op else [] for b in blocks})
    tree = nx.DiGraph()
    tree.add_node(blocks[0])
    dominators = nx.immediate_dominators(flow, blocks[0])
    tree.add_edges_from((dominators[b], b) for b in blocks[1:] if b in dominators)
    for _, block, step in nx.dfs_labeled_edges(tree, blocks[0]):
        yield block, step == "forward"
    if len(tree) < len(blocks):
        order = [*nx.dfs_preorder_nodes(tree, blocks[0]), *(b for b in blocks if b not in tree)]
        yield from ((block, is_entering) for is_entering in (True, False) for block in order)


def _check_symbols(module: ModuleOp) -> None:
    """xDSL would blame the module."""
    seen: dict[str, Operation] = {}
    for op in (op for region in module.regions for block in region.blocks for op in block.ops):
        name = op.get_attr_or_prop("sym_name")
        if isinstance(name, StringAttr) and seen.setdefault(name.data, op) is not op:
            raise error_at(op, f"the symbol @{name.data} is already defined")


def _check_branch(op: Operation) -> None:
    if op.next_op is not None:
        raise VerifyException("has successors, so it must end its block")
    if any(block.parent is not op.parent_region() for block in op.successors):
        raise VerifyException("branches to a block of another region")


def _check_terminated(parent: Operation, block: Block) -> None:
    last = block.last_op
    if last is None or not last.has_trait(IsTerminator):
        raise error_at(last or parent, f"a block of '{parent.name}' ends without a terminator")


def verify(root: Operation) -> None:
    """Raises a LaylineError at the first op that breaks a rule."""
    _Verifier().check_op(root)
