"""The options of the commands that take a model. They stand apart: `--help` needs no xDSL."""

import argparse


def _add_model_arguments(parser: argparse.ArgumentParser, also: str = "") -> None:
    """The options of `layline.compile`."""
    from importlib.metadata import entry_points

    from layline.solvers.layout import STRATEGIES

    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help=f"a .lay file, {also}or an .mlir file from any stage; - reads standard input",
    )
    targets = ", ".join(sorted(entry_points(group="layline.targets").names))
    add("--target", help=f"one of {targets} (default: cpu)")
    add("--machine", metavar="NAME|FILE", help="the machine to compile for (default: this one)")
    add("--layout", choices=STRATEGIES, help="the layout strategy (default: optimal)")
    add("--entry", metavar="NAME", help="the function to run (default: main, or the only one)")
    add("--threads", type=int, metavar="N", help="default: every core that may be used")
    add("--weights", metavar="FILE", help="argN arrays to make constant: .npz or .safetensors")
    add(
        "--shape",
        action="append",
        default=[],
        metavar="argN=4x128",
        help="a typical shape of a dynamic argument, for costs and seeded inputs; repeatable",
    )
    add("--precision", metavar="f32|bf16", help="of products (default: the model's own)")
    add("--mask", metavar="ARG", help="the padding mask: compute only the real positions")
    add("--resident", metavar="ARG,...", help="arguments already in the device's memory")
    add("--state", metavar="ARG[=outN],...", help="arguments that results update in place")
    add("--dump-problem", metavar="FILE", help="write the layout problem, for `layline solve`")


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    from layline.comparison import TOLERANCES

    _add_model_arguments(parser, also="a saved .layline model, ")
    add = parser.add_argument
    add("--inputs", metavar="FILE", help="an .npz of arg0, arg1, ... (default: seeded values)")
    add("--seed", type=int, default=0, metavar="N", help="the seed for made-up inputs")
    add("--output", "-o", metavar="FILE", help="an .npz to receive out0, out1, ...")
    add(
        "--check",
        action="store_true",
        help="compare with the outN arrays among the inputs, or else with the reference target",
    )
    defaults = ", ".join(f"{dtype} {tolerance:g}" for dtype, tolerance in TOLERANCES.items())
    add(
        "--tolerance",
        type=float,
        metavar="SHARE",
        help=f"the error that --check allows, as a share of the largest value ({defaults})",
    )
    add("--timing-only", action="store_true", help="have a simulator only count cycles")
    add("--trace", metavar="FILE", help="write a simulator's trace")
    add("--json", action="store_true", help="print one JSON object")


def _add_compile_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    add = parser.add_argument
    add("--output", "-o", metavar="FILE", required=True, help="the object; the header gets .h")
    add("--name", metavar="PREFIX", help="starts every C name (default: the output's name)")
    add(
        "--external-weights",
        action="store_true",
        help="put the weights in a .weights file beside the object, instead of inside it",
    )


def _add_report_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_arguments(parser)
    add = parser.add_argument
    add("--output", "-o", metavar="FILE", required=True, help="the page to write")
    add("--inputs", metavar="FILE", help="an .npz of arg0, arg1, ... (default: seeded values)")
    add("--no-run", action="store_true", help="show only predictions, as for another machine")
    add("--time-limit", type=float, metavar="SECONDS", help="for each strategy that is compared")


MODEL_COMMANDS = {
    "run": _add_run_arguments,
    "compile": _add_compile_arguments,
    "report": _add_report_arguments,
}
