import numpy as np

from layline.solvers.allocation import waiting


def test_searching_strips_agrees_with_a_plain_scan(monkeypatch):
    monkeypatch.setattr(waiting, "_STRIP", 8)
    rng = np.random.default_rng(0)
    firsts = rng.integers(0, 100, 300)
    lasts = rng.integers(firsts + 1, 101)
    buffers, left = waiting.Waiting(firsts, lasts, 100), set(range(300))
    for _ in range(600):
        begin, end = sorted(rng.integers(0, 101, 2).tolist())
        within = [rank for rank in left if begin <= firsts[rank] and lasts[rank] <= end]
        assert buffers.first_within(begin, end) == min(within, default=buffers.none)
        if within:
            buffers.remove(min(within))
            left.remove(min(within))
