"""Checks the CPU's cost model against the clock, on one thread.

For each model it times every layout strategy, and compares each kernel's predicted cycles with
its measured time. The models have random weights and their published sizes.
"""

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import limits
import numpy as np
import torch
import transformers
from timing import Contender, best_seconds, check, print_goal

import layline
from layline.targets.cpu.plans import Planner, compute_op, layouts_in

STRATEGIES = ("optimal", "greedy", "rule", "local")
IMAGE = (1, 3, 224, 224)
MODELS: dict[str, Callable[[], tuple[torch.nn.Module, torch.Tensor]]] = {
    "resnet50": lambda: (transformers.ResNetModel(transformers.ResNetConfig()), torch.randn(IMAGE)),
    "mobilenet_v2": lambda: (
        transformers.MobileNetV2Model(transformers.MobileNetV2Config()),
        torch.randn(IMAGE),
    ),
    "convnext_tiny": lambda: (
        transformers.ConvNextModel(transformers.ConvNextConfig()),
        torch.randn(IMAGE),
    ),
    "distilbert": lambda: (
        transformers.DistilBertModel(transformers.DistilBertConfig()),
        torch.randint(1000, (1, 128)),
    ),
}


def kernel_times(model: Any, x: torch.Tensor) -> Iterator[tuple[float, float]]:
    """Each launch's predicted cycles and its best seconds."""
    profiles = [model._executable.profile(x.numpy()) for _ in range(5)]
    for runs in zip(*profiles, strict=True):
        kernel = runs[0][0].callee()
        plan = Planner(compute_op(kernel), limits.MACHINE, int).plan(layouts_in(kernel))
        yield plan.cycles, min(seconds for _, seconds in runs)


def measure(name: str, rounds: int) -> float:
    """Prints a row, and returns the time of `optimal` over that of the best heuristic."""
    torch.manual_seed(0)
    module, x = MODELS[name]()
    expected = [result.numpy() for result in module.eval()(x).to_tuple()]
    models = {
        strategy: layline.compile(
            module, example_inputs=(x,), dynamic=False, threads=1, layout=strategy
        )
        for strategy in STRATEGIES
    }
    contenders = {
        strategy: Contender(lambda m=m: m(x).to_tuple()) for strategy, m in models.items()
    }
    for strategy, contender in contenders.items():
        check(f"{name} under {strategy}", contender, expected)
    seconds = best_seconds(contenders, rounds, turn_seconds=0.1, threaded=False)
    cycles, measured = np.array(list(kernel_times(models["optimal"], x))).T
    machine = limits.MACHINE
    hertz = limits.fma_peak() * 1e9 / (2 * machine.fma_units * machine.vector_bytes / 4)
    error = np.abs(cycles / hertz - measured).sum() / measured.sum()
    cells = [
        f"{seconds[s] * 1e3:.2f} ({models[s].statistics()['conversions']})" for s in STRATEGIES
    ]
    print(f"{name:<15}", *(f"{cell:>14}" for cell in cells), f"{error:>13.0%}", flush=True)
    return seconds["optimal"] / min(seconds[strategy] for strategy in STRATEGIES[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    print("Milliseconds (conversions), and the kernels' summed absolute error of prediction")
    print(f"{'':<15}", *(f"{strategy:>14}" for strategy in STRATEGIES), f"{'error':>13}")
    worst = max([measure(name, args.rounds) for name in args.models])
    print_goal("Optimal over the best heuristic, at worst", worst, 1.01, "x", at_most=True)


if __name__ == "__main__":
    main()
