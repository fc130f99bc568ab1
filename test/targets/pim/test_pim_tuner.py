"""The tuner, against exhaustive search and against published mappings."""

import pytest
from pim_support import MACHINES, machine_file

from layline.targets.pim import learned
from layline.targets.pim.drafts import all_plans, is_valid, pruned_plans
from layline.targets.pim.estimates import Task, measure, predict
from layline.targets.pim.host import transfer_stream
from layline.targets.pim.machine import load_machine
from layline.targets.pim.tiling import (
    ATTENTION,
    OUTPUTS,
    PRODUCT,
    Draft,
    Footprint,
    Kernel,
    Product,
    work,
)
from layline.targets.pim.timing import simulate
from layline.targets.pim.tuner import tune


def gemv(*sizes):
    return Kernel(PRODUCT, (Product(sizes),))


def attention(heads, tokens):
    return Kernel(ATTENTION, (Product((heads, tokens, 128)), Product((heads, 128, tokens))))


def least_cycles(task, plans, best=float("inf")):
    def macs(plan):
        return sum(map(work, task.kernel.products, plan, strict=True))

    for plan in sorted(plans, key=macs):
        if (macs(plan) - 1) * task.machine.mac_cycles > best:
            break
        if is_valid(task, plan):
            best = min(best, measure(task, plan).total.cycles)
    return best


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize("sizes", [(1, 700, 900), (5, 333, 128)])
def test_against_exhaustive_search(machine, sizes, tmp_path):
    task = Task(load_machine(machine_file(tmp_path, machine, channels=6)), gemv(*sizes))
    every = list(all_plans(task))
    kept = [tuple(tiling.draft for tiling in tilings) for tilings in pruned_plans(task)]
    best, chosen = least_cycles(task, every), tune(task)
    assert len(kept) < len(every) / 3
    assert least_cycles(task, kept) == best
    assert chosen.cycles <= 1.03 * best
    assert predict(task, task.tilings(chosen.plan)) == pytest.approx(chosen.cycles, rel=0.08)


@pytest.mark.parametrize("machine", ["attacc", "hbm-pim"])
def test_attention_is_pruned_across_its_families(machine, tmp_path):
    few = {"channels": 4, "pseudo_channels": 1, "ranks": 1, "bank_groups": 2}
    task = Task(load_machine(machine_file(tmp_path, machine, **few)), attention(3, 70))
    every = [plan for plan in all_plans(task) if is_valid(task, plan)]
    kept = [tuple(tiling.draft for tiling in tilings) for tilings in pruned_plans(task)]
    assert 9 * len(kept) < len(every)
    assert least_cycles(task, every, best := least_cycles(task, kept)) == best


@pytest.mark.parametrize(
    ("sizes", "best"),
    [
        ((60, 854, 85), Draft((15, 1, 1), (4, 2, 8), OUTPUTS)),  # Ties with one of other loops.
        ((17, 899, 152), Draft((1, 16, 1), (1, 4, 16), OUTPUTS)),  # As many bursts as on 15.
    ],
)
def test_pruning_keeps_drafts_that_only_seem_duplicates(sizes, best):
    task = Task(load_machine("attacc"), gemv(*sizes))
    assert tune(task).cycles <= measure(task, (best,)).total.cycles


@pytest.mark.parametrize("machine", MACHINES)
def test_pruning_shrinks_the_space(machine):
    task = Task(load_machine(machine), gemv(32, 512, 128))
    assert 9 * len(list(pruned_plans(task))) < len(list(all_plans(task)))


@pytest.mark.parametrize(
    ("machine", "kernel", "published", "speedup"),
    [
        ("attacc", attention(1, 512), 930, 5),
        ("attacc", attention(8, 2048), 3810, 1.7),
        ("attacc", attention(17, 2048), 7861, 1.85),
        ("attacc", attention(32, 512), 1855, 0.99),
        ("gddr6-aim", gemv(1, 4096, 1024), 2031, 0.99),
        ("gddr6-aim", gemv(1, 4096, 128), 1023, 2),
    ],
)
def test_against_published_mappings(machine, kernel, published, speedup):
    assert tune(Task(load_machine(machine), kernel)).cycles * speedup < published


def test_staging_keeps_every_channel_busy():
    machine, footprint = load_machine("attacc"), Footprint(16, 64, 32)
    staged, direct = (
        simulate(machine, transfer_stream(machine, footprint, "WR", staged=flag))
        for flag in (True, False)
    )
    assert staged.issued["WR"] == direct.issued["WR"] == 16 * 64 * 32
    assert staged.cycles < 1.1 * 64 * 32 < direct.cycles / 16


def test_xgboost_is_trained_once_and_chooses_well(monkeypatch, tmp_path):
    pytest.importorskip("xgboost")
    path = machine_file(tmp_path, "gddr6-aim", channels=6)
    task = Task(load_machine(path), gemv(3, 450, 700))
    best = least_cycles(task, all_plans(task))
    monkeypatch.setenv("LAYLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(learned, "TRAINING_KERNELS", 24)
    task = task._replace(machine=load_machine(f"{path}+xgboost"))
    chosen = tune(task)
    assert chosen.cycles <= 1.03 * best
    learned._model.cache_clear()
    monkeypatch.setattr(learned, "_train", None)
    assert learned.predict(task, [task.tilings(chosen.plan)]) == [pytest.approx(best, rel=0.1)]
