"""Dimensions that are tied together, and split into factors wherever a reshape asks for it."""

from collections.abc import Sequence

from layline.transforms.simplify_shapes.polynomials import Shape, Size, bounds, exact_quotient


class Dimension:
    """A node of a union-find forest in which a root may be split into an outer and inner part."""

    __slots__ = ("_parent", "_parts", "size")

    def __init__(self, size: Size) -> None:
        self.size = size
        self._parent = self
        self._parts: tuple[Dimension, ...] = ()

    def _root(self) -> Dimension:
        node = self
        while node._parent is not node:
            node._parent = node._parent._parent
            node = node._parent
        return node

    def factors(self) -> Shape:
        """The finest split, outermost first. A unit dimension has no factors."""
        root = self._root()
        if not root._parts:
            return () if root.size == 1 else (root.size,)
        return tuple(factor for part in root._parts for factor in part.factors())


def unify(first: Sequence[Dimension], second: Sequence[Dimension]) -> None:
    """Splits two runs of equal volume until they agree, as far as their sizes allow.

    They are matched from the front, and whatever is left of them from the back.
    """
    left, right = ([dim for dim in reversed(run) if dim.size != 1] for run in (first, second))
    if any(dim.size == 0 for dim in left + right):
        return
    _match_ends(left, right, outermost=True)
    if left and right:
        _match_ends(left[::-1], right[::-1], outermost=False)


def _match_ends(left: list[Dimension], right: list[Dimension], outermost: bool) -> None:
    """Pops matching dimensions off two stacks until neither top divides the other."""
    step = -1 if outermost else 1
    while left and right:
        a, b = left[-1]._root(), right[-1]._root()
        if a is b or (a.size == b.size and not (a._parts and b._parts)):
            kept, merged = (a, b) if a._parts else (b, a)
            merged._parent = kept
            del left[-1], right[-1]
        elif a._parts or b._parts:
            stack, split = (left, a) if a._parts else (right, b)
            stack[-1:] = split._parts[::step]
        elif (rest := _quotient(a.size, b.size)) is not None:
            a._parts = (Dimension(rest), b)[::step]
        elif (rest := _quotient(b.size, a.size)) is not None:
            b._parts = (Dimension(rest), a)[::step]
        else:
            return


def _quotient(size: Size, factor: Size) -> Size | None:
    """The other factor, provided that it can never be negative."""
    rest = exact_quotient(size, factor)
    return rest if rest is not None and bounds(rest)[0] >= 0 else None
