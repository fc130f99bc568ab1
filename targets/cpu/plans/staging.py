"""Decides whether a product in a slice packs its vector operand as it goes."""

from layline.dialects import ragged
from layline.targets.cpu.dialect import GemmSchedule
from layline.targets.cpu.plans.access import Placed
from layline.targets.cpu.plans.products import Product, batch_loops, product_for
from layline.transforms.compute.indexing import plain_loops

_MAX_STAGE_BYTES = 512 << 10  # Of stack.
_CYCLES_PER_VECTOR = 1.0


def can_stage(product: Product, schedule: GemmSchedule) -> bool:
    """The sum must be one loop, which is cut into stretches because there are several tiles."""
    rows = [product.placed.formula.static_extent(loop) for loop in product.rows]
    size = schedule.depth * schedule.vectors * product.placed.machine.vector_bytes
    is_simple = product.group == 1 and len(product.levels() or ()) == 1
    is_plain = plain_loops(product.vector.read.indices) is not None and not product.vector.casts
    return is_simple and is_plain and None in rows and size <= _MAX_STAGE_BYTES


def staged_if_faster(
    placed: Placed, schedule: GemmSchedule, cycles: float
) -> tuple[GemmSchedule, float]:
    product = product_for(placed, schedule)
    if product is None or product.is_padded() or not can_stage(product, schedule):
        return schedule, cycles
    if not isinstance(product.vector.read.tensor.owner, ragged.SliceOp):
        return schedule, cycles
    strided, packed = (
        product.cycles(schedule.rows, schedule.vectors, levels)
        for levels in (product.levels() or [], [])
    )
    vectors = placed.trips((*product.depth, product.column)) / product.lanes
    saved = (strided - packed - vectors * _CYCLES_PER_VECTOR) * placed.trips(batch_loops(product))
    return (schedule._replace(staged=1), cycles - saved) if saved > 0 else (schedule, cycles)
