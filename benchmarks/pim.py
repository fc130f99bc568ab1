"""Simulated time and energy of PIM kernels and of decoding, under each way of scheduling them.

    python benchmarks/pim.py [kernels] [decoding] [published] [--data FOLDER]

`kernels` has the sizes of DCC (arXiv 2511.15503). `published` needs a folder with
`attacc_attention.csv` and `aim_gemv.csv`: the cycles that github.com/scale-snu/attacc_simulator
and github.com/arkhadem/aim_simulator report for the mappings of AttAcc and of CENT.
"""

import argparse
import csv
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
from math import prod
from pathlib import Path
from statistics import geometric_mean

from layline.targets.pim.drafts import all_plans, is_valid
from layline.targets.pim.estimates import Task, measure
from layline.targets.pim.host import Cost, host_cost, transfer_stream
from layline.targets.pim.machine import AIM, ATTACC, HBM_PIM, Machine, load_machine
from layline.targets.pim.tiling import (
    ATTENTION,
    DEPTH,
    ELEMENTWISE,
    OUTPUTS,
    PRODUCT,
    Draft,
    Footprint,
    Kernel,
    Operation,
    Plan,
    Product,
    work,
)
from layline.targets.pim.timing import simulate
from layline.targets.pim.tuner import tune

HEAD = 128
ELEMENT_BYTES = 2
MODELS = {"GPT-3 13B": (40, 40, 20480, 1), "LLaMA 33B": (60, 52, 17920, 2)}
"""Layers, heads, feed-forward width, and the matrices that lead into the feed-forward layer."""
_SAMPLED_STEPS = 4


def gemv(batch: int, outputs: int, depth: int, vectors: int = 1) -> Kernel:
    return Kernel(PRODUCT, (Product((batch, outputs, depth), vectors=vectors),))


def attention(heads: int, tokens: int) -> Kernel:
    return Kernel(ATTENTION, (Product((heads, tokens, HEAD)), Product((heads, HEAD, tokens))))


def reduction(batch: int, length: int) -> Kernel:
    return Kernel(PRODUCT, (Product((1, batch, length), is_sum=True),))


def add(batch: int, length: int) -> Kernel:
    operations = (Operation("load", 0), Operation("add", 1))
    return Kernel(ELEMENTWISE, (Product((1, batch * length, 1)),), operations)


def relu(batch: int, length: int) -> Kernel:
    return add(batch, length)._replace(operations=(Operation("load_relu", 0),))


def fixed_plan(task: Task) -> Plan:
    """The vendors' mappings: heads over channels if there are any, and otherwise outputs."""
    machine, kernel, first = task.machine, task.kernel, task.kernel.products[0]
    channels, cores, banks = machine.channels, machine.cores, machine.banks_per_group
    if kernel.form == ELEMENTWISE:
        return (Draft((1, channels, 1), (1, cores, 1), OUTPUTS),)
    if first.is_sum:
        rows = min(first.sizes[OUTPUTS], channels)
        return (Draft((1, rows, channels // rows), (1, 1, cores), DEPTH),)
    over = (channels, 1, 1) if first.sizes[0] > 1 else (1, channels, 1)
    if machine.kind != ATTACC:
        return (Draft(over, (1, cores, 1), DEPTH),)
    keys = Draft(over, (1, cores // banks, banks), DEPTH)
    return (keys, Draft(over, (1, banks, cores // banks), OUTPUTS))[: len(kernel.products)]


def compute_only(task: Task) -> list[Plan]:
    """Plans with the least work for each core. A tuner blind to movement cannot tell them apart,
    so a few are taken, evenly spaced, to stand for its choice."""
    products, least, tied = task.kernel.products, float("inf"), []
    work_of = cache(lambda number, draft: work(products[number], draft))
    for plan in all_plans(task):
        amount = sum(map(work_of, range(len(plan)), plan, strict=True))
        if amount < least and is_valid(task, plan):
            least, tied = amount, []
        if amount == least:
            tied.append(plan)
    return [plan for plan in tied[:: -(-len(tied) // 5)] if is_valid(task, plan)]


def _elements(kernel: Kernel) -> tuple[int, int]:
    """Of the tensors in the banks, and of the vectors and results."""
    first, last = kernel.products[0], kernel.products[-1]
    banked = sum(prod(each.sizes) for each in kernel.products)
    if kernel.form == ELEMENTWISE:
        return banked * kernel.inputs, banked
    exchanged = first.sizes[DEPTH] * (not first.is_sum) + last.sizes[OUTPUTS]
    return banked, first.sizes[0] * first.vectors * exchanged


def on_host(task: Task, on_chip: bool) -> Cost:
    banked, exchanged = _elements(task.kernel)
    moved = banked + exchanged * (not on_chip)
    return host_cost(
        task.machine, moved * ELEMENT_BYTES, 2 * banked * task.kernel.products[0].vectors
    )


def in_memory(task: Task, plans: list[Plan], on_chip: bool) -> Cost:
    """The median plan, with the host's reading of inputs and writing of results."""
    banked, exchanged = _elements(task.kernel)
    moved = banked * task.moved + exchanged * (not on_chip)
    costs = sorted(measure(task, plan).total for plan in plans)
    return costs[len(costs) // 2].plus(host_cost(task.machine, moved * ELEMENT_BYTES))


def compare(task: Task, on_chip: bool = False) -> dict[str, Cost]:
    return {
        "joint": in_memory(task, [tune(task).plan], on_chip),
        "compute-only": in_memory(task, compute_only(task), on_chip),
        "fixed": in_memory(task, [fixed_plan(task)], on_chip),
        "host": on_host(task, on_chip),
    }


def _row(label: str, machine: Machine, costs: dict[str, Cost], scale: float) -> str:
    cells = (
        f"{cost.cycles * machine.cycle_ns / scale:10.3f}{cost.energy_nj / scale:10.3f}"
        for cost in costs.values()
    )
    return f"{label:44}{''.join(cells)}"


def _header(title: str, time: str, energy: str) -> None:
    names = "".join(f"{name:>20}" for name in ("joint", "compute-only", "fixed", "host"))
    print(f"\n{title:44}{names}\n{'':44}{f'{time:>10}{energy:>10}' * 4}")


def dcc_kernels() -> Iterator[tuple[str, str, dict[str, Kernel]]]:
    shapes = list(product((1, 4), (32, 64), (512, 4096)))
    lengths = list(product((1, 2, 4), (1024, 2048, 4096)))
    for machine in (ATTACC, HBM_PIM):
        yield "GEMV", machine, {f"{b}x{h}x128x{n}": gemv(b * h, n, HEAD) for b, h, n in shapes}
    yield "attention", ATTACC, {f"{b}x{h}x128x{n}": attention(b * h, n) for b, h, n in shapes}
    flat: list[tuple[Callable[[int, int], Kernel], str]] = [
        (reduction, ATTACC),
        (reduction, HBM_PIM),
        (add, HBM_PIM),
        (relu, HBM_PIM),
    ]
    for make, machine in flat:
        yield make.__name__, machine, {f"{b}x{n}": make(b, n) for b, n in lengths}


def kernels(_: argparse.Namespace) -> None:
    """Matrices are resident. The operands of the other kernels are rearranged, as in DCC."""
    _header("Kernel (simulated)", "us", "uJ")
    for name, machine_name, sizes in dcc_kernels():
        machine, rows = load_machine(machine_name), []
        for size, kernel in sizes.items():
            rows.append(compare(Task(machine, kernel, moved=name not in ("GEMV", "attention"))))
            print(_row(f"{name} {size} on {machine_name}", machine, rows[-1], 1e3), flush=True)
        for other in list(rows[0])[1:]:
            time, energy = (
                geometric_mean(row[other][figure] / row["joint"][figure] for row in rows)
                for figure in range(2)
            )
            print(f"    {other} / joint: {time:.2f}x time, {energy:.2f}x energy")
    for name in (ATTACC, HBM_PIM):
        machine = load_machine(name)
        footprint = Footprint(machine.channels, machine.cores, 64)
        staged, direct = (
            simulate(machine, transfer_stream(machine, footprint, "WR", staged=flag)).cycles
            for flag in (True, False)
        )
        print(f"Rearranging on {name}: {staged} cycles staged on chip, {direct} core by core")


def decoding(_: argparse.Namespace) -> None:
    """One stack would hold a few layers, so this is the time of a pipeline of such stacks."""
    _header("Decoding on attacc, per step (simulated)", "ms", "mJ")
    machine, compared = load_machine(ATTACC), cache(compare)
    for (name, (layers, heads, inner, gates)), batch, (prompt, output) in product(
        MODELS.items(), (1, 4), ((128, 2048), (2048, 128), (2048, 2048))
    ):
        width = heads * HEAD
        matrices = [(3 * width, width), (width, width), (gates * inner, width), (width, inner)]
        parts = [(gemv(1, *shape, vectors=batch), layers) for shape in matrices]
        for step in range(_SAMPLED_STEPS):
            tokens = prompt + output * (2 * step + 1) // (2 * _SAMPLED_STEPS)
            parts.append((attention(batch * heads, tokens), layers / _SAMPLED_STEPS))
        # Activations stay on the host's chip. Each step writes one key and one value a head.
        appending = host_cost(machine, layers * 2 * batch * width * ELEMENT_BYTES)
        totals: dict[str, Cost] = {}
        for kernel, count in parts:
            for way, cost in compared(Task(machine, kernel), True).items():
                totals[way] = totals.get(way, appending).plus(Cost(*(x * count for x in cost)))
        label = f"{name}, batch {batch}, {prompt} in, {output} out"
        print(_row(label, machine, totals, 1e6), flush=True)


def published(args: argparse.Namespace) -> None:
    if args.data is None:
        raise SystemExit("the comparison with published mappings needs --data")

    def tuned(machine: str, kernel: Kernel) -> tuple[int, int]:
        task = Task(load_machine(machine), kernel)
        measured = measure(task, tune(task).plan)
        return round(measured.device.cycles), round(measured.total.cycles)

    def rows(name: str) -> list[dict[str, str]]:
        return list(csv.DictReader((args.data / name).read_text("utf-8-sig").splitlines()))

    print(
        "\nSimulated cycles      fixed  commands  with merge  fixed / merged  merged / MACs alone"
    )
    for row in rows("attacc_attention.csv"):
        heads, tokens, fixed = (int(row[key]) for key in ("heads", "seq_len", "cycles"))
        device, total = tuned(ATTACC, attention(heads, tokens))
        ratios = f"{fixed / total:16.3f}{total / int(row['mac_stream_cycles']):21.3f}"
        print(f"{f'attention {heads}x{tokens}':20}{fixed:7}{device:10}{total:12}{ratios}")
    best: dict[tuple[int, int], int] = {}
    for row in rows("aim_gemv.csv"):
        shape = int(row["out"]), int(row["inp"])
        best[shape] = min(int(row["cycles"]), best.get(shape, 1 << 62))
    for (outputs, depth), fixed in best.items():
        device, total = tuned(AIM, gemv(1, outputs, depth))
        print(f"{f'GEMV {outputs}x{depth}':20}{fixed:7}{device:10}{total:12}{fixed / total:16.3f}")


def main() -> None:
    parts = {part.__name__: part for part in (kernels, decoding, published)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    parser.add_argument("--data", type=Path, help="the folder with the published cycle counts")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"unknown part '{unknown.pop()}'")
    for name in args.parts or list(parts)[: 3 if args.data else 2]:
        parts[name](args)


if __name__ == "__main__":
    main()
