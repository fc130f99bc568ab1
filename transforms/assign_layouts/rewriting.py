"""Writes chosen layouts into the IR."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from xdsl.dialects import func, tensor
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern
from xdsl.rewriter import Rewriter

from layline.dialects.diagnostics import remark
from layline.dialects.layout import ConvertOp, Layout, describe, layout_of, with_layout
from layline.dialects.tensor_types import is_tensor
from layline.dialects.weights import constant_of, make_constant
from layline.transforms.assign_layouts.nodes import row_major


@dataclass
class ApplyLayouts(RewritePattern):
    """Must meet the ops in order, so that a conversion comes before all that share it."""

    chosen: Mapping[Operation, Mapping[SSAValue, Layout]]
    """For each op, the layouts of its results and of the tensors that it uses."""
    returned: Mapping[int, Layout]
    """The layout of each of the function's results that is not row-major."""
    conversions: int = 0
    _originals: dict[SSAValue, SSAValue] = field(default_factory=dict)
    _copies: dict[tuple[SSAValue, Layout], SSAValue] = field(default_factory=dict)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if isinstance(op, func.ReturnOp):
            for position, value in enumerate(op.operands):
                if is_tensor(value):
                    layout = self.returned.get(position) or row_major(value)
                    op.operands[position] = self._in_layout(value, layout, op, rewriter)
            return
        if (layouts := self.chosen.get(op)) is None:
            return
        for user in op.walk():
            for position, value in enumerate(user.operands):
                if (layout := layouts.get(self._originals.get(value, value))) is not None:
                    user.operands[position] = self._in_layout(value, layout, op, rewriter)
            if user is not op and isinstance(user, GenericOp):
                for init, result in zip(user.outputs, user.results, strict=True):
                    if init.type != result.type:
                        rewriter.replace_value_with_new_type(result, init.type)
        for result in filter(is_tensor, op.results):
            if not layouts[result].is_row_major:
                typed = with_layout(result.type, layouts[result])
                self._originals[rewriter.replace_value_with_new_type(result, typed)] = result

    def retype(self, argument: SSAValue, layout: Layout) -> None:
        if not layout.is_row_major:
            typed = with_layout(argument.type, layout)
            self._originals[Rewriter.replace_value_with_new_type(argument, typed)] = argument

    def _in_layout(
        self, value: SSAValue, layout: Layout, user: Operation, rewriter: PatternRewriter
    ) -> SSAValue:
        if layout_of(value.type) == layout:
            return value
        if (value, layout) not in self._copies:
            typed, origin = with_layout(value.type, layout), value.owner
            if (weight := constant_of(value)) is not None:
                copy: Operation = make_constant(weight, typed)
            elif isinstance(origin, tensor.EmptyOp):
                copy = tensor.EmptyOp(origin.dynamic_sizes, typed)
            else:
                copy, origin = ConvertOp(value, layout), user
                self.conversions += 1
                before = describe(layout_of(value.type))
                remark(user, f"converts an operand from {before} to {describe(layout)}")
            copy.location = (origin if isinstance(origin, Operation) else user).location
            self._copies[value, layout] = rewriter.insert(copy).results[0]
        return self._copies[value, layout]
