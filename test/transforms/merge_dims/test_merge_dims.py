"""What contractions look like at the end of simplification."""

import pytest
from support import MODELS, apply_passes, assert_close, evaluate, load_case

from layline.transforms.compute.nests import Nest
from layline.transforms.compute.structure import multiplied

FUSED = "layline-generalize,layline-absorb-views,layline-recognize,layline-fuse"


def contractions(module):
    nests = (Nest.of(op) for op in module.walk())
    return [nest for nest in nests if nest and multiplied(nest)]


@pytest.mark.parametrize("model", ["bert_layer", "llama_block"])
def test_projections_are_plain_products_again(model):
    fused = apply_passes(MODELS / f"{model}.mlir", FUSED)
    assert max(len(nest.extents) for nest in contractions(fused)) > 4
    merged = apply_passes(fused, "layline-merge-dims")
    assert {len(nest.extents) for nest in contractions(merged)} == {3}
    inputs, expected = load_case(model)
    assert_close(evaluate(merged, inputs), expected)


def test_pointwise_convolutions_keep_their_image_dimensions():
    fused = apply_passes(MODELS / "resnet_stack.mlir", FUSED)
    merged = apply_passes(fused, "layline-merge-dims")
    assert [n.extents for n in contractions(merged)] == [n.extents for n in contractions(fused)]
