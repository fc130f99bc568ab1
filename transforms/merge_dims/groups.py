"""Decides which loops of a contraction, and of the ops fused with it, can become one."""

from collections.abc import Callable, Iterator
from itertools import permutations
from typing import NamedTuple

from xdsl.dialects import tensor
from xdsl.dialects.linalg.ops import GenericOp
from xdsl.ir import Operation, SSAValue

from layline.dialects import nn
from layline.dialects.tensor_types import is_tensor
from layline.dialects.weights import constant_of
from layline.transforms.compute.expressions import Position, loops_used, walk
from layline.transforms.compute.indexing import Indices, plain_loops
from layline.transforms.compute.nests import Nest, reduces
from layline.transforms.compute.structure import multiplied
from layline.transforms.simplify_shapes.inference import Shapes
from layline.transforms.simplify_shapes.polynomials import Shape
from layline.transforms.simplify_shapes.reshaping import has_encodings

Pair = tuple[int, int]
"""An outer loop, and the inner loop that it is merged with."""


class Member(NamedTuple):
    op: GenericOp
    nest: Nest
    sizes: Shape

    def accesses(self) -> Iterator[tuple[SSAValue, Indices]]:
        for read in self.nest.reads():
            yield read.tensor, read.indices
        for output, result in zip(self.nest.outputs, self.op.results, strict=True):
            yield result, output.indices
            if not isinstance(output.init.owner, tensor.EmptyOp):
                yield output.init, output.indices


def is_movable(value: SSAValue, indices: Indices) -> bool:
    """Whether the tensor's dimensions can be put in any order for this access, at no cost."""
    only_reader = isinstance(value.owner, nn.AttentionOp) and value.has_one_use()
    return plain_loops(indices) is not None and (only_reader or constant_of(value) is not None)


class Group:
    """The generics of one kernel."""

    def __init__(self, members: list[Member]) -> None:
        self.members = members
        self.inner: dict[Operation, dict[int, int]] = {member.op: {} for member in members}
        """For each generic, the loop that each outer loop is merged with."""
        self._users: dict[SSAValue, list[tuple[Member, Indices]]] = {
            result: [] for member in members for result in member.op.results
        }
        for member in members:
            for value, indices in member.accesses():
                if value in self._users:
                    self._users[value].append((member, indices))

    @staticmethod
    def of(op: Operation, shapes: Shapes) -> Group | None:
        """None unless the op is a generic or a group of generics, with a reduction to merge."""
        ops = list(op.body.block.ops)[:-1] if isinstance(op, nn.FusedOp) else [op]
        generics = [inner for inner in ops if isinstance(inner, GenericOp)]
        if not any(map(reduces, generics)) or has_encodings(op):
            return None
        members: list[Member] = []
        for inner in ops:
            if isinstance(inner, GenericOp):
                nest, sizes = Nest.of(inner), shapes.loop_sizes(inner)
                if nest is None or sizes is None:
                    return None
                members.append(Member(inner, nest, sizes))
            elif any(is_tensor(value) for nested in inner.walk() for value in nested.operands):
                return None
        group = Group(members)
        gathered = (gather.tensor for member in members for gather in member.nest.gathers())
        return None if any(value in group._users for value in gathered) else group

    def plan(self, is_spatial: Callable[[Operation, int], bool]) -> bool:
        """Chooses the merges, and says whether there are any."""
        for member in self.members:
            if (factors := multiplied(member.nest)) is None:
                continue
            used_by_factors = [loops_used(factor) for factor in factors]
            roles = [
                (loop in member.nest.reductions, *(loop in used for used in used_by_factors))
                for loop in range(len(member.sizes))
            ]
            for pair in permutations(range(len(roles)), 2):
                reduces, left, right = role = roles[pair[0]]
                if role != roles[pair[1]] or not (reduces or left != right):
                    continue
                found = self._spread(member, pair)
                if found and not any(is_spatial(member.op, loop) for loop in pair):
                    for op, (outer, inner) in found.items():
                        self.inner[op][outer] = inner
        return any(self.inner.values())

    def _spread(self, start: Member, pair: Pair) -> dict[Operation, Pair] | None:
        """The pair that each generic must merge if `start` merges `pair`; None if one cannot."""
        found: dict[Operation, Pair] = {start.op: pair}
        pending = [start]
        while pending:
            member = pending.pop()
            pair = found[member.op]
            if not self._is_free(member, pair):
                return None
            inits = [output.init for output in member.nest.outputs]
            for value, indices in member.accesses():
                movable = value not in inits and is_movable(value, indices)
                if not _is_mergeable(indices, pair, member.sizes, movable):
                    return None
                along = [index.loop for index in indices]
                if value not in self._users or pair[0] not in along:
                    continue
                axis = along.index(pair[0])
                for user, theirs in self._users[value]:
                    outer, inner = theirs[axis].loop, theirs[axis + 1].loop
                    if outer is None or inner is None:
                        return None
                    if user.op not in found:
                        pending.append(user)
                    if found.setdefault(user.op, (outer, inner)) != (outer, inner):
                        return None
        return found

    def _is_free(self, member: Member, pair: Pair) -> bool:
        """Whether both loops are static, alike, unseen by the body, and not merged otherwise."""
        outer, inner = pair
        nest, merged = member.nest, self.inner[member.op]
        last = inner
        while last in merged:
            last = merged[last]
        positions = [expr for expr in walk(*nest.roots) if isinstance(expr, Position)]
        return (
            all(isinstance(size := member.sizes[loop], int) and size > 0 for loop in pair)
            and (outer in nest.reductions) == (inner in nest.reductions)
            and outer not in merged
            and inner not in merged.values()
            and last != outer
            and loops_used(*positions).isdisjoint(pair)
        )


def _is_mergeable(indices: Indices, pair: Pair, sizes: Shape, movable: bool) -> bool:
    """Whether the access can be written with one counter in place of the pair's."""
    outer, inner = pair
    match [axis for axis, index in enumerate(indices) if not index.loops.isdisjoint(pair)]:
        case []:
            return True
        case [axis] if (index := indices[axis]).is_linear:
            return index.coefficient(outer) == index.coefficient(inner) * sizes[inner]
        case [first, second]:
            in_order = (indices[first].loop, indices[second].loop) == pair
            return (in_order and second == first + 1) or (
                movable and {indices[first].loop, indices[second].loop} == set(pair)
            )
    return False
