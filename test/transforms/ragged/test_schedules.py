"""No schedule, and no prefix of the passes, changes a result."""

import pytest
from fuzzing.ragged import RaggedKernel
from support import apply_passes, assert_close, evaluate

import layline
from layline.reading import to_text
from layline.transforms.ragged.pipeline import RaggedPipeline


def case(seed):
    kernel = RaggedKernel(seed)
    return kernel.text, kernel.inputs, evaluate(kernel.plain, kernel.inputs)


def op_names(module):
    """In order, except that a size may be read earlier or later."""
    return sorted((op.name for op in module.walk()), key=lambda name: name == "tensor.dim")


@pytest.mark.parametrize("seed", range(4))
def test_each_pass_keeps_results_and_is_idempotent(seed):
    text, inputs, expected = case(seed)
    module = layline.parse(text)
    for step in RaggedPipeline(machine="avx2").passes():
        module = layline.parse(to_text(apply_passes(module, step)))
        assert_close(evaluate(module, inputs), expected)
        again = apply_passes(module, step)
        assert op_names(again) == op_names(module), step.name


@pytest.mark.parametrize("seed", range(100, 103))
def test_native_code_from_any_stage(seed):
    text, inputs, expected = case(seed)
    done = RaggedPipeline().passes()[: seed * 3 % 10]
    printed = to_text(apply_passes(text, list(done)))
    assert_close(layline.compile(printed, threads=seed % 3 + 1)(*inputs), expected)
