"""The generator for `cpu.attention`, which picks a form by the number of queries."""

from layline.dialects import nn
from layline.targets.cpu.dialect import AttentionSchedule
from layline.targets.cpu.kernels.few_queries import FewQueries
from layline.targets.cpu.kernels.frame import Frame
from layline.targets.cpu.kernels.live_keys import LiveKeys
from layline.targets.cpu.kernels.many_queries import ManyQueries
from layline.targets.cpu.kernels.paired_queries import PairedQueries
from layline.targets.cpu.plans.attention import MAX_DYNAMIC_HEAD, Attention

_MAX_SCORE_BYTES = 48 << 10  # Of stack.


def emit_attention(
    frame: Frame, attention: Attention, schedule: AttentionSchedule, zero_masked: bool
) -> None:
    b, formula, across = frame.b, attention.placed.formula, attention.query_loop
    if frame.return_if_empty(formula):
        return
    for loops in (attention.depth, [attention.column]):
        if not isinstance(size := frame.size(formula, *loops), int):
            frame.fail_if(
                b.compare(">", size, MAX_DYNAMIC_HEAD),
                lambda op: isinstance(op, nn.AttentionOp),
                f"a dynamic head size may be at most {MAX_DYNAMIC_HEAD}; make this one static",
            )
    live = attention.bound and LiveKeys(frame, attention, attention.bound)
    block = min(schedule.keys, _MAX_SCORE_BYTES // (schedule.vectors * b.machine.vector_bytes))
    is_few = across is None or (
        attention.suits_few
        and schedule.rows > 1
        and b.compare("<", frame.size(formula, across), schedule.rows)
    )
    many = PairedQueries if PairedQueries.suits(attention) else ManyQueries
    b.choose(
        is_few,
        lambda: FewQueries(frame, attention, block).emit(live, zero_masked),
        lambda: many(frame, attention, schedule.vectors, block).emit(live, zero_masked),
    )
