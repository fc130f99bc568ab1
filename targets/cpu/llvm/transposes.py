"""Transposes a square of vectors in registers."""

from layline.targets.cpu.llvm.builder import Builder
from layline.targets.cpu.llvm.types import Value, bits_of

_SHUFFLE_BITS = 128  # Shuffles that stay within this much of a register are the cheapest.


def transposed(b: Builder, rows: list[Value]) -> list[Value]:
    """Swaps ever smaller blocks across the diagonal, and then transposes within the blocks."""
    side = len(rows)
    group, rows = min(side, _SHUFFLE_BITS // max(8, bits_of(rows[0].type))), list(rows)
    size = side
    while (size := size // 2) >= group:
        upper = [n - size + side if n & size else n for n in range(side)]
        for n in (n for n in range(side) if not n & size):
            pair = rows[n], rows[n + size]
            rows[n], rows[n + size] = (
                b.shuffle(*pair, [pick + shift for pick in upper]) for shift in (0, size)
            )
    # Interleaving the upper half of a block with the lower, log2(group) times, transposes it.
    half = group // 2
    lower = [n - n % group + n % group // 2 + side * (n % 2) for n in range(side)]
    for _ in range(group.bit_length() - 1):
        rows = [
            b.shuffle(rows[n], rows[n + half], [pick + shift for pick in lower])
            for n in range(side)
            if n % group < half
            for shift in (0, half)
        ]
    return rows
