"""Kernels and machines for the PIM tests."""

import re
from pathlib import Path

import numpy as np
from support import assert_close

import layline
from layline.comparison import TOLERANCES
from layline.targets.pim import machine as machines

MACHINES = ("attacc", "hbm-pim", "gddr6-aim")
DTYPES = {"f16": np.float16, "f32": np.float32}


def machine_file(folder, base, **settings):
    """A copy of a built-in machine with other settings."""
    text = (Path(machines.__file__).parent / "machines" / f"{base}.toml").read_text()
    for key, value in settings.items():
        text, count = re.subn(rf"^{key} = .*$", f"{key} = {value}", text, flags=re.MULTILINE)
        text += f"{key} = {value}\n" * (count == 0)
    path = folder / f"my-{base}.toml"
    path.write_text(text)
    return str(path)


def _tensor(loops, sizes, element):
    return f"tensor<{''.join(f'{sizes[loop]}x' for loop in loops)}{element}>"


def _map(loops, sizes):
    return f"affine_map<({', '.join(sizes)}) -> ({', '.join(loops)})>"


def einsum(formula, element="f16", **sizes):
    """IR for `out += product of the inputs`, whose last argument is the initial `out`."""
    operands, result = formula.split("->")
    tensors = [*operands.split(","), result]
    types = [_tensor(loops, sizes, element) for loops in tensors]
    inputs = range(len(tensors) - 1)
    kinds = ", ".join('"parallel"' if loop in result else '"reduction"' for loop in sizes)
    sums = _tensor(result, sizes, "f32")
    factors = [f"%x{n}" if element == "f32" else f"%wide{n}" for n in inputs]
    body = [f"%wide{n} = arith.extf %x{n} : {element} to f32" for n in inputs if element != "f32"]
    if len(factors) == 2:
        body, factors = [*body, f"%term = arith.mulf {', '.join(factors)} : f32"], ["%term"]
    return f"""
func.func @main({"".join(f"%arg{n}: {types[n]}, " for n in inputs)}%init: {sums}) -> {sums} {{
  %y = linalg.generic {{
      indexing_maps = [{", ".join(_map(loops, sizes) for loops in tensors)}],
      iterator_types = [{kinds}]}}
      ins({", ".join(f"%arg{n}" for n in inputs)} : {", ".join(types[:-1])}) outs(%init : {sums}) {{
  ^bb0({"".join(f"%x{n}: {element}, " for n in inputs)}%sum: f32):
    {" ".join(body)}
    %new = arith.addf %sum, {factors[0]} : f32
    linalg.yield %new : f32
  }} -> {sums}
  return %y : {sums}
}}"""


def attention(heads, tokens, depth, columns, batch=None):
    """Arguments: queries, keys and values. With a batch, also a bias for each of its tokens."""
    sizes = {"b": batch or 1, "h": heads, "t": tokens, "d": depth, "e": columns}
    loops = ["bhd", "bhtd", "bhte", *(["bt"] if batch else []), "bhe"]
    q, k, v, *bias, out = (_tensor(own, sizes, "f32" if own == "bt" else "f16") for own in loops)
    return f"""
func.func @main(%q: {q}, %k: {k}, %v: {v}{f", %bias: {bias[0]}" if batch else ""}) -> {out} {{
  %o = nn.attention %q, %k, %v {f"extras(%bias : {bias[0]})" if batch else ""}
      maps [{", ".join(_map(own, sizes) for own in loops)}] {{
  ^bb0(%score: f32{", %extra: f32" if batch else ""}):
    %scale = arith.constant {depth**-0.5:.6f} : f32
    %scaled = arith.mulf %score, %scale : f32
    {"%biased = arith.addf %scaled, %extra : f32" if batch else ""}
    nn.yield {"%biased" if batch else "%scaled"} : f32
  }} : {q}, {k}, {v} -> {out}
  return %o : {out}
}}"""


def normal(*shapes, dtype=np.float16, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def run_checked(source, inputs, launches=1, **options):
    """Compiles for PIM, compares with the reference in the machine's format, and returns it."""
    model = layline.compile(source, target="pim", **options)
    actual = model(*inputs)
    assert model.statistics()["pim_ops"] == launches
    tolerance = max(TOLERANCES[dtype.name] for dtype in (np.dtype("f2"), *model.working_dtypes()))
    assert_close(actual, layline.compile(source, target="reference")(*inputs), tolerance)
    return model
