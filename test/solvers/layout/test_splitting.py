from itertools import combinations, pairwise

import numpy as np
import pytest

from layline.solvers.layout import dp, hubs, splitting
from layline.solvers.layout.budget import Budget
from layline.solvers.layout.network import INF, Network
from layline.solvers.layout.ragged import starts_of


def network_of(rng, sizes, edges, impossible=0.0):
    heads, tails = np.array(edges).T
    areas = sizes[heads] * sizes[tails]
    unary, pool = (rng.integers(0, 100, n).astype(float) for n in (sizes.sum(), areas.sum()))
    pool[rng.random(len(pool)) < impossible] = INF
    return Network(sizes, unary, heads, tails, starts_of(areas), pool)


def random_network(seed):
    rng = np.random.default_rng(seed)
    edges = [(0, 1), *(pair for pair in combinations(range(1, 11), 2) if rng.random() < 0.35)]
    return network_of(rng, rng.integers(2, 5, 11), edges, impossible=seed % 3 / 6)


@pytest.mark.parametrize("chunk", [1, splitting.CHUNK])
def test_it_finds_the_optimum(chunk, monkeypatch):
    monkeypatch.setattr(splitting, "CHUNK", chunk)
    for network in map(random_network, range(40)):
        outcome, best = splitting.minimize(network, Budget()), dp.minimize(network, INF, Budget())
        assert outcome.proved
        assert outcome.bound == network.cost_of(outcome.values) == best.bound


def test_cutting_hubs_leaves_a_true_bound(monkeypatch):
    monkeypatch.setattr(hubs, "KEPT_EDGES", 3)
    proofs = set()
    for network in map(random_network, range(60)):
        outcome, best = splitting.minimize(network, Budget()), dp.minimize(network, INF, Budget())
        assert outcome.bound <= best.bound
        assert not outcome.proved or network.cost_of(outcome.values) == best.bound
        proofs.add(outcome.proved)
    assert proofs == {True, False}


def test_long_paths_fall_apart(monkeypatch):
    """Each pair of eight variables is joined by a path, so DP needs a table over all of them."""
    edges, count = [], 8
    for a, b in combinations(range(8), 2):
        path = [a, *range(count, count + 20), b]
        edges += pairwise(path)
        count += 20
    network = network_of(np.random.default_rng(0), np.full(count, 4), edges)
    best = dp.minimize(network, INF, Budget())
    monkeypatch.setattr(dp, "MAX_TABLE", 4**5)
    assert dp.minimize(network, INF, Budget()) is None
    outcome = splitting.minimize(network, Budget())
    assert outcome.proved and network.cost_of(outcome.values) == best.bound
