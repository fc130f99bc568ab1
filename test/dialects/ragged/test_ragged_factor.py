"""A ragged factor rounds a dimension's storage up, and leaves the elements where they were."""

import numpy as np
import pytest

from layline.dialects.layout import Factor, Layout


@pytest.mark.parametrize(
    ("shape", "physical"), [((3, 5), (8, 3)), ((2, 4), (4, 2)), ((1, 0), (0, 1))]
)
def test_packing(shape, physical):
    layout = Layout((Factor(1, ragged=4), Factor(0)))
    array = np.arange(np.prod(shape)).reshape(shape)
    packed = layout.pack(array)
    assert packed.shape == layout.physical_shape(shape) == physical
    assert np.array_equal(packed[: shape[1]], array.T)
    assert np.array_equal(layout.unpack(packed, shape), array)
