"""Helpers for tests: small models, and numerical checks against the reference evaluator."""

from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import PassPipeline
from xdsl.transforms import get_all_passes

import layline
from layline.comparison import compare
from layline.plugin import PASSES
from layline.reading import to_text, verify
from layline.seeded_inputs import candidate_inputs
from layline.transforms.evaluator import evaluate_function
from layline.transforms.symbols import find_entry

MODELS = Path(__file__).parent / "models"


def _cases():
    for model in sorted(MODELS.glob("*.mlir")):
        for data in sorted(MODELS.glob(f"{model.name.split('.')[0]}.*npz")):
            yield model, data


MODEL_CASES = list(_cases())
"""Every (model, .npz) pair of paths in MODELS."""


def load_case(data):
    """The inputs and the expected results in an .npz file: a path, or a stem such as "mlp"."""
    with np.load(data if isinstance(data, Path) else MODELS / f"{data}.npz") as arrays:
        return tuple(
            [arrays[f"{prefix}{i}"] for i in range(sum(k.startswith(prefix) for k in arrays))]
            for prefix in ("arg", "out")
        )


def apply_passes(source, passes):
    """A verified copy of `source` (path, text or module) after `passes`.

    `passes` is a pipeline such as "layline-fuse,cse", a pass, or a list of either.
    """
    module = source.clone() if isinstance(source, ModuleOp) else layline.parse(source)
    context = layline.context()
    for item in passes if isinstance(passes, list | tuple) else [passes]:
        if isinstance(item, str):
            steps = PassPipeline.parse_spec({**get_all_passes(), **PASSES}, item).passes
        else:
            steps = [item() if isinstance(item, type) else item]
        for step in steps:
            step.apply(context, module)
            verify(module)
    return module


def seeded_inputs(module, shapes=None, entry=None):
    """Valid inputs. `shapes` maps argument numbers to shapes; other dynamic sizes are 4."""
    return next(candidate_inputs(find_entry(module, entry), shapes))


def evaluate(source, inputs, entry=None):
    """A list of the results. Uninitialised floats read as NaN."""
    module = source if isinstance(source, ModuleOp) else layline.parse(source)
    return evaluate_function(find_entry(module, entry), inputs, poison=True)


def assert_close(actual, expected, tolerance=None):
    """Compares arrays, or lists or tuples of arrays, as `layline run --check` does."""
    actual, expected = (x if isinstance(x, list | tuple) else [x] for x in (actual, expected))
    assert len(actual) == len(expected), f"{len(actual)} results, expected {len(expected)}"
    for number, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        mismatch = compare(np.asarray(got), np.asarray(wanted), tolerance).mismatch
        assert mismatch is None, f"result {number} {mismatch}"


def assert_same_results(source, passes, inputs=None, *, tolerance=None, entry=None):
    """Checks that `passes`, then printing and parsing, keep the results. Returns the new module."""
    original = source if isinstance(source, ModuleOp) else layline.parse(source)
    inputs = seeded_inputs(original, entry=entry) if inputs is None else inputs
    expected = evaluate(original, inputs, entry)
    assert not any(x.size > 1 and np.all(x != x) for x in expected), "a result is all NaN"
    transformed = apply_passes(original, passes)
    actual = evaluate(to_text(transformed), inputs, entry)
    assert [x.dtype for x in actual] == [x.dtype for x in expected]
    assert_close(actual, expected, tolerance)
    return transformed
