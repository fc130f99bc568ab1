"""Turns a seed into a program: a chain of steps that may branch from any earlier value."""

from collections.abc import Sequence
from typing import NamedTuple

from fuzzing import arithmetic, patterns, products, views
from fuzzing.builder import DTYPES, Builder
from fuzzing.ragged import RaggedKernel

_SMALL = (1, 2, 3, 4, 5, 6, 8, 12, 17)
_WIDE = (1, 2, 3, 5, 7, 8, 16, 17, 32, 33, 48, 64, 70, 130)
_HEAVY = (*products.STEPS, *patterns.STEPS)
_IN_MEMORY = (
    products.einsum,
    products.matmul,
    arithmetic.total,
    arithmetic.chain,
    patterns.attention,
)


class Family(NamedTuple):
    share: int
    """Of every 20 seeds."""
    stages: Sequence = ()
    """Each is the steps to choose from, and the fewest and most to take."""
    sizes: tuple = _WIDE
    room: int = 3000
    """Roughly the most elements in a tensor."""
    elements: tuple = ("f32",) * 6 + tuple(DTYPES) + ("f16", "bf16")
    pin_share: float = 0.05
    special_share: float = 0
    """Of the float arrays, those that hold NaNs and infinities."""


FAMILIES = {
    "views": Family(
        4,
        [((*views.STEPS * 2, arithmetic.elementwise, arithmetic.reduce, products.einsum), 3, 9)],
        _SMALL,
        600,
    ),
    "arithmetic": Family(2, [((*arithmetic.STEPS * 3, *views.STEPS), 2, 6)], special_share=0.2),
    "mixed": Family(4, [((*views.STEPS, *arithmetic.STEPS, *_HEAVY), 3, 6)]),
    "kernel": Family(
        3,
        [((*_HEAVY, *arithmetic.FOLDS), 1, 1), (arithmetic.POINTWISE, 0, 1)],
        (*_WIDE, 128, 300),
        20_000,
        pin_share=0.4,
    ),
    "network": Family(2, [(views.STEPS, 0, 1), (_HEAVY, 1, 2), (views.STEPS, 0, 1)]),
    "image": Family(
        1,
        [([products.named_window], 1, 2), ((*arithmetic.POINTWISE, *views.STEPS), 0, 1)],
        (3, 16, 17, 32, 48, 64),
        80_000,
        ("f32",) * 6 + ("bf16", "f16", "i8"),
    ),
    "memory": Family(
        3,
        [(views.STEPS, 0, 1), (_IN_MEMORY, 1, 2)],
        (1, *_WIDE, 300),
        2000,
        ("f16", "f16", "f32", "bf16"),
        0,
    ),
    "ragged": Family(1),
}
_ROTATION = [name for name, family in FAMILIES.items() for _ in range(family.share)]


class Program(NamedTuple):
    family: str
    text: str
    inputs: list
    plain: str
    """The same function without anything that only guides the compiler."""


def family_of(seed):
    return _ROTATION[seed * 7 % len(_ROTATION)]


def _first_shape(b, family):
    if family == "image":
        sides, channels = [b.pick(1, 4, 7, 8, 9, 14) for _ in range(2)], b.new_size()
        return [b.pick(1, 1, 2), *b.pick([channels, *sides], [*sides, channels])]
    if family == "memory" and b.chance(0.6):  # A few vectors.
        return [*(b.pick(1, 2, 3) for _ in range(b.pick(0, 1, 2))), b.new_size()]
    return b.new_shape(b.pick(0, *(1, 2, 2, 3, 3, 4, 4) * 3))


def generate(seed, family=None, layout=None, upstream=False):
    """See `Builder` for `layout` and `upstream`."""
    family = family or family_of(seed)
    if family == "ragged":
        kernel = RaggedKernel(seed)
        return Program(family, kernel.text, kernel.inputs, kernel.plain)
    settings, b = FAMILIES[family], Builder(seed, layout, upstream)
    b.sizes = (*settings.sizes, *[0] * 2 * b.chance(0.1))
    b.room, b.pin_share, b.dynamic_share = settings.room, settings.pin_share, b.pick(0, 0, 0.4)
    element = b.pick(*settings.elements)
    b.element = element if "f" in element else "f32"
    b.special_share = settings.special_share
    data = b.array(_first_shape(b, family), element, b.pick(1, 1, 1, 4, 0.1))
    current, branches = b.argument(data, element), []
    for steps, fewest, most in settings.stages:
        for _ in range(b.random.randint(fewest, most)):
            b.values.append(current)
            if b.chance(0.12) or current.size > 3 * b.room or current.rank > 5:
                modest = [x for x in b.values if x.size <= 3 * b.room and x.rank <= 5]
                current = b.pick(*modest or b.values[:1])
                branches.append(b.values[-1])
            tries = (step(b, current.at()) for step in b.shuffled(steps))
            current = b.pinned(next(filter(None, tries), current))
    text = b.text([current, *branches[-2:], *b.some(b.values, 0.1)])
    return Program(family, text, b.inputs, text)
