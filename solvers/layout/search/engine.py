"""The search loop.

Each moment of a usage limit has a price per byte, which rises while the moment overflows and falls
while it has room (Lagrangian relaxation). At each set of prices, message passing gives a lower
bound and a selection that tree moves improve. Every few rounds that selection is squeezed under
the limit, the room that is left is filled, and the result is crossed with the best so far.
"""

from itertools import count

import numpy as np

from layline.solvers.compiling import interruptible
from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import INF, Network, Outcome
from layline.solvers.layout.ragged import Array, ranges
from layline.solvers.layout.search import moves
from layline.solvers.layout.search.graph import graph_of, leaves_first, loads_of
from layline.solvers.layout.search.messages import pass_messages
from layline.solvers.layout.search.moves import Scratch, State
from layline.solvers.layout.search.ties import Tied, tie
from layline.solvers.layout.usage import UsageLimit

_SWEEPS = 4
_TREE_ARCS = 200
_ROUNDS_PER_ANSWER = 6
_FIRST_EPOCH = 100
"""Rounds before the prices go back to those of the best bound. Each epoch is longer."""

_PATIENCE = 600
"""Without a time limit, rounds that may pass with no better answer."""

_OVERTIME = 120
"""Rounds that may run past the budget while there is no answer at all."""

_FILL = (1, 0.7, 0.4, 0.15, 0)
"""Falling shares of the prices, so that room goes first to what gains most from it."""

_HARD = 1e100
"""A fine for overflowing that no gain outweighs."""


class _Search:
    def __init__(
        self, tied: Tied, first_core: int, usage: UsageLimit | None, budget: Budget
    ) -> None:
        self.network = network = tied.network
        self.graph, self.loads = graph_of(network, first_core), loads_of(tied, usage)
        self.room = np.zeros(0) if usage is None else usage.room.astype(float)
        self.budget = budget
        self.unary = np.minimum(network.unary, self.graph.forbidden)
        self.messages = np.zeros(self.graph.slots[-1])
        self.rng = np.random.default_rng(0)
        self.count = len(network.sizes)
        self.scratch = Scratch(
            *np.zeros((5, self.count), np.int64),
            costs=np.zeros(len(self.unary)),
            work=np.zeros(2 * network.sizes.max()),
        )
        self.load_owners = np.arange(self.count).repeat(np.diff(self.loads.starts))
        self.load_sizes = network.sizes[self.load_owners]
        self.load_values = ranges(self.graph.starts[self.load_owners], self.load_sizes)
        self.sweep_steps = 2 * network.areas().sum() + 300 * len(network.heads)
        self.best: State | None = None
        self.cost = INF

        state = self.state_of(np.zeros(self.count, np.int64))
        # The first calls load or compile the loops.
        with budget.clock.paused(), interruptible(lambda: budget.clock.interrupted):
            pass_messages(self.graph, self.unary, self.messages, state.values, 0, self.scratch.work)
            self.recombine(state, self.unary, state.values, 0)
            self.move(state, self.unary, self.unary, roots=np.zeros(0, np.int64))

    def prices_of(self, rates: Array) -> Array:
        """What each value pays for its bytes, at `rates` for each moment."""
        loads, before = self.loads, np.concatenate([[0], rates.cumsum()])
        paid = (before[loads.lasts] - before[loads.firsts]).repeat(self.load_sizes) * loads.amounts
        self.budget.spend(10 * len(paid) + 20_000)
        return np.bincount(self.load_values, paid, len(self.unary)).astype(float, copy=False)

    def excess_of(self, values: Array) -> Array:
        loads, moments = self.loads, len(self.room) + 1
        taken = loads.amounts[loads.offsets + values[self.load_owners]]
        steps = np.bincount(loads.firsts, taken, moments) - np.bincount(loads.lasts, taken, moments)
        return steps[:-1].cumsum() - self.room

    def state_of(self, values: Array) -> State:
        width = 1 << len(self.room).bit_length()
        peaks = np.zeros(2 * width)
        peaks[width : width + len(self.room)] = self.excess_of(values)
        while width > 1:
            pairs = peaks[width : 2 * width].reshape(-1, 2)
            peaks[width // 2 : width] = tops = np.maximum(pairs[:, 0], pairs[:, 1])
            pairs -= tops[:, None]
            width //= 2
        return State(values.copy(), peaks)

    def move(
        self,
        state: State,
        unary: Array,
        prices: Array,
        spread: float = 0,
        fine: float = 0,
        roots: Array | None = None,
    ) -> None:
        if roots is None:  # A tree covers many variables, but none that has no neighbour.
            chance = np.where(np.diff(self.graph.arcs) > 0, max(0.3, 300 / self.count), 1)
            roots = self.rng.permutation((self.rng.random(self.count) < chance).nonzero()[0])
        seed = int(self.rng.integers(1 << 31))
        work = moves.move_trees(
            self.graph, self.loads, unary, prices, state, self.scratch,
            roots, _TREE_ARCS, float(spread), float(fine), seed,
        )  # fmt: skip
        self.budget.spend(2 * work + 50_000)

    def recombine(self, state: State, unary: Array, other: Array, fine: float) -> None:
        roots = self.rng.permutation(self.count)
        moves.recombine(
            self.graph, self.loads, unary, state, other, self.scratch, roots, float(fine)
        )

    def relax(self, rates: Array, priced: Array) -> tuple[State, float]:
        """A selection that is good at these prices, and a lower bound."""
        values, work = np.zeros(self.count, np.int64), self.scratch.work
        total = pass_messages(self.graph, priced, self.messages, values, _SWEEPS, work)
        self.budget.spend(_SWEEPS * self.sweep_steps + 200_000)
        refund = float((rates * self.room).sum())
        rounding = 4e-15 * (np.abs(self.messages).sum() + self.count * (abs(total) + refund))
        return self.state_of(values), total - refund - rounding

    def squeeze(self, state: State, rates: Array) -> bool:
        """Raises the prices of moments that overflow until none does."""
        for attempt in range(40):
            if state.peaks[1] <= 0 or (self.best and self.budget.expired):
                break
            excess = np.maximum(0, self.excess_of(state.values))
            rates = rates + excess / max(1, excess.sum()) * rates.sum() * (0.1 + attempt / 40)
            prices = self.prices_of(rates)
            self.move(state, self.unary + prices, prices, spread=0.5)
        return state.peaks[1] <= 0

    def shake(self, state: State, prices: Array) -> None:
        """Improves the selection under blurred costs, to leave a local minimum."""
        typical = min(self.cost, self.graph.forbidden) / self.count
        noise = self.rng.random(len(prices)) * self.rng.random()
        blurred = self.unary + prices * (1 + 0.3 * noise) + noise * typical * 4
        self.move(state, blurred, prices, spread=0.5)

    def offer(self, state: State, prices: Array) -> bool:
        """Improves a selection that fits, and crosses it with the best. True if that got better."""
        for share in _FILL:
            self.move(state, self.unary + share * prices, prices, spread=0.5, fine=_HARD)
            if self.budget.expired:
                break
        if self.best:
            other = state.values.copy()
            self.recombine(state, self.unary, self.best.values, _HARD)
            self.recombine(self.best, self.unary, other, _HARD)
        before = self.cost
        for candidate in self.best, state:
            if candidate and (cost := self.network.cost_of(candidate.values)) < self.cost:
                self.best, self.cost = candidate, cost
        return self.cost < before

    def run(self, step: int) -> float:
        """Returns a lower bound."""
        moments, budget = len(self.room), self.budget
        scale = max(1, np.median(self.room), self.loads.amounts.max() / 100) if moments else 1
        state, bound = self.relax(np.zeros(moments), self.unary)
        rates = best_rates = np.full(moments, max(step, bound) * 0.3 / scale / max(1, moments))
        previous, improved, epoch_start, best_priced = state.values, 0, 0, -INF
        for turn in count():
            prices = self.prices_of(rates)
            priced = self.unary + prices
            state, relaxed = self.relax(rates, priced)
            bound = max(bound, relaxed)
            if relaxed > best_priced:
                best_priced, best_rates = relaxed, rates
            if bound > self.graph.forbidden / 8:  # More than any selection costs.
                return INF
            self.move(state, priced, prices)
            self.recombine(state, priced, previous, 0)
            previous, excess = state.values.copy(), self.excess_of(state.values)

            if turn % _ROUNDS_PER_ANSWER == 0 or not moments:
                if self.best and self.rng.random() < 0.3:
                    state = self.state_of(self.best.values)
                    self.shake(state, prices)
                if self.squeeze(state, rates) and self.offer(state, prices):
                    improved = turn
            stale = budget.seconds == INF and turn > 2 * improved + _PATIENCE
            if self.cost - bound < step or stale:
                break
            if budget.expired and (self.best or turn > _OVERTIME or not moments):
                break

            age = turn - epoch_start
            rates = rates * np.exp(np.clip(excess / scale, -1, 1) / (1 + age / 20) ** 0.7)
            rates = np.clip(rates, rates.sum() * 1e-4 / max(1, moments) + 1e-30, 1e40)
            if age > _FIRST_EPOCH + 2 * epoch_start:
                rates, epoch_start = best_rates, turn
        return bound


def search(network: Network, usage: UsageLimit | None, budget: Budget, step: int) -> Outcome:
    """If it finds nothing within the limit, the values are arbitrary."""
    nothing = np.zeros_like(network.sizes)
    network = network._replace(
        unary=network.unary.astype(float, copy=False), pool=network.pool.astype(float, copy=False)
    )
    if (tied := tie(network)) is None:
        return Outcome(nothing, INF, True)
    tied, first_core = leaves_first(tied)
    try:
        searcher = _Search(tied, first_core, usage, budget)
    except KeyboardInterrupt:
        if not budget.clock.interrupted:
            raise
        return Outcome(nothing, 0, False)
    bound = max(0, searcher.run(step))
    if searcher.best is None:
        return Outcome(nothing, bound, bound == INF)
    return Outcome(tied.expand(searcher.best.values), bound, searcher.cost - bound < step)
