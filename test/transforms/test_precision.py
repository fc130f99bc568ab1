import pytest
from support import MODELS, assert_same_results, load_case

from layline.dialects import nn
from layline.transforms.pipelines import SimplifyPipeline


@pytest.mark.parametrize("name", ["bert_layer", "unet", "jax_attention"])
def test_rounded_operands_stay_near(name):
    inputs, _ = load_case(name)
    passes = SimplifyPipeline("bf16")
    module = assert_same_results(MODELS / f"{name}.mlir", passes, inputs, tolerance=3e-2)
    assert "bf16" in str(module)
    for op in module.walk():
        if isinstance(op, nn.AttentionOp):
            assert all(str(each.type).endswith("bf16>") for each in op.operands[:3])
