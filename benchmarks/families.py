"""Model families that no pass was tuned on, on any target. family_models.py builds them.

Results are checked against eager PyTorch first. On `cpu`, times stand beside the peers'. On
`trainium` and `pim`, cycles are simulated, and stand beside a roofline: the core's on `trainium`,
and on `pim` the host's, which the banks can beat.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import family_models
import numpy as np
import torch
import torch_models
import trainium
import transformers
from timing import print_goal
from torch_models import PEERS, Case
from xdsl.dialects.builtin import ModuleOp

import layline
from layline.comparison import TOLERANCES, compare
from layline.targets.pim import machine as pim_machine
from layline.targets.pim.host import host_cost
from layline.targets.trainium import machine as trainium_machine


def imported(case: Case, static: bool, path: Path | None = None) -> layline.Model:
    return layline.compile(
        case.module,
        example_inputs=case.inputs,
        target="reference",
        dynamic=False if static else None,
        save_mlir=path,
    )


def save(case: Case, static: bool, folder: Path) -> None:
    """For `layline run NAME.mlir --inputs NAME.npz --check`."""
    folder.mkdir(parents=True, exist_ok=True)
    start = time.process_time()
    imported(case, static, folder / f"{case.name}.mlir")
    seconds = time.process_time() - start
    arrays = {f"arg{number}": x.numpy() for number, x in enumerate(case.inputs)}
    np.savez(folder / f"{case.name}.npz", out0=case.module(*case.inputs).numpy(), **arrays)
    print(f"{case.name:<24}imported and saved in {seconds:.1f} s", flush=True)


def host_roofline(case: Case, machine: pim_machine.Machine) -> float:
    """In cycles, if the host read the inputs and every weight but the tables' once."""
    tables = torch.nn.Embedding | torch.nn.EmbeddingBag
    layers = [part for part in case.module.modules() if not isinstance(part, tables)]
    weights = {weight for layer in layers for weight in layer.parameters(recurse=False)}
    size = sum(x.numel() for x in (*weights, *case.inputs)) * machine.dtype.itemsize
    return host_cost(machine, size, torch_models.gflop_of(case) * 1e9).cycles


def simulate(case: Case, module: ModuleOp, target: str, args: argparse.Namespace) -> None:
    arrays, precision = [x.numpy() for x in case.inputs], args.precision
    start = time.process_time()
    model = layline.compile(
        module,
        target=target,
        machine=args.machine,
        precision=precision if target == "trainium" else None,
        timing_only=args.timing_only,
    )
    result, checked = model(*arrays), "unchecked"
    seconds = time.process_time() - start
    if not args.timing_only:
        formats = [result.dtype, *model.working_dtypes()]
        tolerance = max(TOLERANCES.get(dtype.name, 0) for dtype in formats)
        outcome = compare(result, case.module(*case.inputs).numpy(), tolerance)
        if outcome.mismatch:
            raise SystemExit(f"{case.name} on {target}: the result {outcome.mismatch}")
        checked = f"error {outcome.error:.1e}"
    if target == "trainium":
        bound = trainium.roofline(module, trainium_machine.load_machine(args.machine), precision)
    else:
        bound = host_roofline(case, pim_machine.load_machine(args.machine))
    figures = model.statistics()
    cycles, miss = figures["cycles"], figures["predicted_cycles"] / figures["cycles"] - 1
    banked = f", {figures['pim_ops']} ops in the banks" if target == "pim" else ""
    print(
        f"{case.name:<24}{target:<9}{cycles:>14,.0f} simulated cycles,{bound / cycles:7.1%} of the "
        f"roofline, predicted {miss:+.1%}{banked}, {checked}, {seconds:.1f} s to compile and run",
        flush=True,
    )


def print_leads(outcomes: list[torch_models.Outcome], precision: str) -> None:
    print()
    leads = [outcome.lead(f"layline {precision}") for outcome in outcomes]
    print_goal(f"{precision} over the best peer, geometric mean", geometric_mean(leads), 1, "x")
    for outcome, lead in zip(outcomes, leads, strict=True):
        print_goal(f"  {outcome.case} on {outcome.threads} thread(s)", lead, 1, "x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add, names = parser.add_argument, list(family_models.FAMILIES)
    add("--models", nargs="+", choices=names, default=names)
    add("--sizes", nargs="+", choices=family_models.SIZES, default=family_models.SIZES)
    add("--target", nargs="+", choices=("cpu", "trainium", "pim"), default=["cpu"])
    add("--machine", help="of a simulated target")
    add("--timing-only", action="store_true", help="a simulator computes no results to check")
    add("--precision", choices=("f32", "bf16"), default="f32")
    add("--threads", nargs="+", type=int, default=[1])
    add("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    add("--static", action="store_true", help="compile Layline for the one input shape too")
    add("--rounds", type=int, default=5)
    add("--profile", action="store_true", help="print Layline's time in each kernel")
    add("--keep", type=Path, metavar="FOLDER", help="keep the ONNX files for reuse")
    add("--save", type=Path, metavar="FOLDER", help="only write each model's IR, and an .npz")
    args = parser.parse_args()
    args.precisions = [args.precision]
    transformers.logging.set_verbosity_error()
    cases = (
        Case(f"{name}-{size}", *family_models.build(name, size), dynamo=name == "mamba")
        for size in args.sizes
        for name in args.models
    )
    outcomes: list[torch_models.Outcome] = []
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for case in cases:
            if args.save:
                save(case, args.static, args.save)
                continue
            if "cpu" in args.target:
                folder = args.keep or Path(scratch)
                outcomes += (torch_models.measure(case, n, args, folder) for n in args.threads)
            if simulated := [target for target in args.target if target != "cpu"]:
                module = imported(case, static=True).module
                for target in simulated:
                    simulate(case, module, target, args)
    if outcomes and args.peers:
        print_leads(outcomes, args.precision)


if __name__ == "__main__":
    main()
