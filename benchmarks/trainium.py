"""The layout study of "Tensor Seeks Layout" (arXiv 2608.21555), on the simulated Trainium core.

Every cycle count comes from a model of the hardware; nothing runs on a device.

DATA holds bert_base.mlir and resnet50.mlir: transformers' `BertModel` (1x128 tokens) and
`ResNetForImageClassification` (1x3x224x224), printed by torch-mlir's `fx.export_and_import` as
linalg on tensors, with the floating-point `state_dict` entries as the last arguments. The other
models are in trainium_models.py, and need PyTorch.
"""

import argparse
import resource
import time
from collections.abc import Callable
from functools import cache, partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from timing import print_goal

import layline
from layline.dialects.element_types import dtype_of
from layline.dialects.tensor_types import shape_of
from layline.dialects.weights import constant_of
from layline.targets.common.signature import Signature
from layline.targets.trainium.kernels import Kernel, is_argument
from layline.targets.trainium.machine import Machine, load_machine
from layline.targets.trainium.rules import PARTITIONS
from layline.transforms.compute.expressions import Gather, Read
from layline.transforms.compute.inlining import COMPUTE_OPS
from layline.transforms.pipelines import SimplifyPipeline
from layline.transforms.symbols import find_entry

HEURISTICS = ("local", "greedy", "rule")
FROM_FILES = ("resnet50", "bert_base")
MODELS = (*FROM_FILES, "unet", "perceiver", "llama_block")

MATMUL = """
func.func @main(%a: !matrix, %b: !matrix) -> !matrix {
  %zero = arith.constant 0.0 : bf16
  %empty = tensor.empty() : !matrix
  %start = linalg.fill ins(%zero : bf16) outs(%empty : !matrix) -> !matrix
  %product = linalg.matmul ins(%a, %b : !matrix, !matrix) outs(%start : !matrix) -> !matrix
  return %product : !matrix
}
""".replace("!matrix", "tensor<4096x4096xbf16>")


@cache
def read_model(name: str, data: Path, bind: bool) -> Any:
    """As a module, whose weights are constants unless it comes from a file and `bind` is false."""
    if name not in FROM_FILES:
        import trainium_models

        model, inputs = trainium_models.build(name)
        options = {"example_inputs": inputs, "dynamic": False, "target": "reference"}
        return layline.compile(model, **options).module
    module = layline.parse(data / f"{name}.mlir")
    parameters = Signature.of(find_entry(module, None)).parameters
    random = np.random.default_rng(0)
    weights = {
        number: random.random(parameter.shape, np.float32) + 0.5
        for number, parameter in enumerate(parameters)
        if bind and number and parameter.dtype.kind == "f"
    }
    return layline.compile(module, target="reference", weights=weights).module


def timed(module: Any, **options: Any) -> dict[str, float]:
    """The simulator's figures, and the seconds taken to compile and to simulate."""
    start = time.perf_counter()
    model = layline.compile(module, target="trainium", timing_only=True, **options)
    return {**model.statistics(), "seconds": time.perf_counter() - start}


def roofline(module: Any, machine: Machine, precision: str) -> float:
    """In cycles: the larger of FLOPs at peak and compulsory bytes at the DMA rate.

    Compulsory are the results, and the arguments and constants that are read, each once. Of a
    table, only what is gathered counts. Under bf16, the weights of products count as bf16.
    """
    module = module.clone()
    SimplifyPipeline(precision).apply(layline.context(), module)
    ops = list(find_entry(module, None).body.ops)
    moved = {value: prod(shape_of(value)) for value in ops[-1].operands}
    products = 0
    for op in (op for op in ops if isinstance(op, COMPUTE_OPS)):
        for analysis in (tiler.analysis for tiler in Kernel.of(op, machine).tilers):
            points = partial(_points, analysis.extents)
            for fold in filter(analysis.depths, analysis.factors):
                products += points({*analysis.free[fold], *fold.loops})
            for read in analysis.formula.expressions:
                if isinstance(read, Read | Gather) and (
                    constant_of(read.tensor) or is_argument(read.tensor)
                ):
                    moved[read.tensor] = min(
                        prod(shape_of(read.tensor)), points(analysis.free[read])
                    )
    size = sum(count * dtype_of(value.type).itemsize for value, count in moved.items())
    passes = 4 if precision == "f32" else 1
    return max(products * passes / PARTITIONS**2, size / machine.dma_bytes_per_cycle)


def _points(extents: dict[int, int], loops: Any) -> int:
    return prod(extents[loop] for loop in loops)


def study(read: Callable[[str], Any], names: list[str], machine: str, precision: str) -> None:
    print(f"\n{machine}, {precision}: simulated cycles, and each heuristic's over the optimal's")
    columns = ("optimal", *HEURISTICS, "predicted", "roofline", "spills", "compile s")
    print(f"{'':<12}" + "".join(f"{column:>11}" for column in columns))
    losses, errors = [], []
    for name in names:
        module = read(name)
        runs = {
            strategy: timed(module, machine=machine, precision=precision, layout=strategy)
            for strategy in ("optimal", *HEURISTICS)
        }
        best = runs["optimal"]
        ratios = [runs[strategy]["cycles"] / best["cycles"] for strategy in HEURISTICS]
        misses = [run["predicted_cycles"] / run["cycles"] - 1 for run in runs.values()]
        share = roofline(module, load_machine(machine), precision) / best["cycles"]
        cells = [f"{best['cycles']:,}", *(f"{ratio:.3f}x" for ratio in ratios)]
        cells += [f"{misses[0]:+.1%}", f"{share:.1%}", best["spills"], f"{best['seconds']:.1f}"]
        print(f"{name:<12}" + "".join(f"{cell:>11}" for cell in cells), flush=True)
        losses.append(1 / min(ratios) - 1)
        errors += map(abs, misses)
    print_goal("optimal's worst loss to a heuristic", 100 * max(losses), 1, "%", at_most=True)
    print_goal(
        "worst error of a prediction, any strategy", 100 * max(errors), 10, "%", at_most=True
    )


def rooflines(read: Callable[[str], Any], machine: str) -> None:
    print(f"\n{machine}: share of the roofline, simulated")
    for title, module, precision, goal in (
        ("4096^3 matmul, bf16", layline.parse(MATMUL), "bf16", 92),
        ("BERT-base, f32", read("bert_base"), "f32", 70),
        ("BERT-base, bf16", read("bert_base"), "bf16", 60),
    ):
        cycles = timed(module, machine=machine, precision=precision)["cycles"]
        share = roofline(module, load_machine(machine), precision) / cycles
        print_goal(title, 100 * share, goal, "%")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, metavar="DATA")
    parser.add_argument("--machine", default="trn1")
    parser.add_argument("--precision", choices=("f32", "bf16"), default="f32")
    parser.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rooflines", action="store_true", help="check these, and skip the study")
    parser.add_argument("--unbound", action="store_true", help="leave weights as arguments")
    args = parser.parse_args()
    read = partial(read_model, data=args.data, bind=not args.unbound)
    if args.rooflines:
        rooflines(read, args.machine)
    else:
        study(read, args.models, args.machine, args.precision)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print_goal("peak memory of this whole process", peak, 4, " GB", at_most=True)


if __name__ == "__main__":
    main()
