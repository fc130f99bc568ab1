"""Verification that finds uses before definitions, and reports one located error."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from xdsl.dialects.builtin import FunctionType, ModuleOp, SymbolRefAttr
from xdsl.dialects.func import CallOp, FuncOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.irdl import IRDLOperation
from xdsl.irdl.dominance import DominanceInfo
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
                op.verify(verify_nested_ops=False)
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
        dominance = DominanceInfo(region) if len(blocks) > 1 else None
        for block in blocks:
            defined: list[SSAValue] = list(block.args)
            for other in blocks:
                if dominance and dominance.strictly_dominates(other, block):
                    defined += [*other.args, *(value for op in other.ops for value in op.results)]
            self.visible.update(defined)
            for op in block.ops:
                self.check_op(op)
                self.visible.update(op.results)
                defined += op.results
            self.visible.difference_update(defined)
            if len(blocks) > 1 or not parent.has_trait(NoTerminator):
                _check_terminated(parent, block)


def _check_terminated(parent: Operation, block: Block) -> None:
    last = block.last_op
    if last is None or not last.has_trait(IsTerminator):
        raise error_at(last or parent, f"a block of '{parent.name}' ends without a terminator")


def verify(root: Operation) -> None:
    """Raises a LaylineError at the first op that breaks a rule."""
    _Verifier().check_op(root)
