"""The layout algebra, against element-by-element definitions."""

import math
import random

import numpy as np
import pytest

import layline
from layline.dialects.layout import REPLICA, Factor, Layout, LayoutAttr, layout_of

SEEDS = range(300)


def random_layout(rng, rank, padded=True):
    factors = []
    for dim in range(rank):
        divisor = 1
        for _ in range(rng.choice([0, 0, 1, 2])):
            size = rng.choice([1, 2, 3, 4])
            factors.append(Factor(dim, divisor, size))
            divisor *= size
        factors.append(Factor(dim, divisor))
    factors = list(dict.fromkeys(factors))
    if rng.random() < 0.7:
        rng.shuffle(factors)
    layout = Layout(tuple(factors))
    if padded and rng.random() < 0.3:
        return layout.padded([(rng.randrange(2), rng.randrange(3)) for _ in range(rank)], -1)
    return layout


def numbered(shape):
    return np.arange(1, math.prod(shape) + 1).reshape(shape)


def places(layout, array):
    """Where each element of a numbered array lands, and the size of the buffer."""
    flat = layout.pack(array).ravel().tolist()
    return [flat.index(number) for number in array.ravel()], len(flat)


@pytest.mark.parametrize("seed", SEEDS[:60])
def test_packing_puts_each_element_at_its_digits(seed):
    rng = random.Random(seed)
    shape = [rng.randint(0, 6) for _ in range(rng.randint(0, 3))]
    layout, array = random_layout(rng, len(shape)), numbered(shape)
    physical = layout.pack(array)
    assert physical.shape == layout.physical_shape(shape)
    for index in np.ndindex(*shape):
        digits = [(index[f.dim] + layout.margins(f.dim)[0]) // f.divisor for f in layout.factors]
        digits = [n % f.size if f.size else n for n, f in zip(digits, layout.factors, strict=True)]
        assert physical[tuple(digits)] == array[index]
    np.testing.assert_array_equal(layout.unpack(physical, shape), array)


def test_simplifying_keeps_the_bytes_and_settles():
    for seed in SEEDS:
        rng = random.Random(seed)
        shape = [rng.choice([1, 2, 4, 5, 6, 12]) for _ in range(rng.randint(1, 3))]
        layout, array = random_layout(rng, len(shape)), numbered(shape)
        simple = layout.simplified(shape)
        assert places(simple, array) == places(layout, array), (layout, shape)
        assert simple.simplified(shape) == simple


def test_reshaping_keeps_the_bytes():
    found = 0
    for seed in range(1500):
        rng = random.Random(seed)
        parts = [[rng.choice([1, 2, 3, 4]) for _ in range(rng.randint(1, 3))] for _ in range(2)]
        groups = [list(range(len(parts[0]))), [len(parts[0]) + n for n in range(len(parts[1]))]]
        shapes = [[math.prod(part) for part in parts], parts[0] + parts[1]]
        before, after = shapes if seed % 2 else shapes[::-1]
        layout = random_layout(rng, len(before))
        if (view := layout.reshaped(before, after, groups)) is not None:
            found += 1
            assert places(view, numbered(after)) == places(layout, numbered(before)), seed
    assert found > 500


def test_panels_become_heads():
    panels = Layout((Factor(1, 64), Factor(0), Factor(1, 1, 64)))
    heads = panels.reshaped((-1, 768), (-1, 12, 64), [[0], [1, 2]])
    assert heads == Layout.ordered([1, 0, 2])
    assert heads.reshaped((-1, 12, 64), (-1, 768), [[0], [1, 2]]) == panels


def test_row_major_survives_any_reshape():
    assert Layout.row_major(3).reshaped((-1, -1, 1), (-1,), [[0, 1, 2]]).is_row_major
    assert Layout.row_major(1).reshaped((-1,), (1, -1, -1), [[0, 1, 2]]).is_row_major


def test_halo_holds_the_fill_and_replicas_hold_copies():
    layout = Layout((Factor(REPLICA, 1, 2, "bank"), Factor(0)), ((1, 2),), -math.inf)
    row = [-math.inf, 5, 6, -math.inf, -math.inf]
    np.testing.assert_array_equal(layout.pack(np.array([5.0, 6.0])), [row, row])


@pytest.mark.parametrize("fill", [0.0, -0.0, math.nan, -math.inf, 1e30, -3, 2**62 + 1])
def test_text_round_trips(fill):
    layout = random_layout(random.Random(1), 2).padded([(1, 0), (0, 2)], fill)
    type = f"tensor<4x4xf32, {LayoutAttr(layout)}>"
    module = layline.parse(f'func.func private @f({type})\n"builtin.module"() ({{^a:}}) : () -> ()')
    assert layout_of(module.ops.first.function_type.inputs.data[0]) == layout
