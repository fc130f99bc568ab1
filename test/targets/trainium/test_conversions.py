"""Changes of layout between two places in SBUF."""

import numpy as np
import pytest

import layline


@pytest.mark.parametrize(
    ("shape", "first", "second"),
    [
        ((6, 2, 3, 4, 5), "d0 on partition, d1, d2, d3, d4", "d1 on partition, d0, d2, d3, d4"),
        ((70, 3), "d0 on partition, d1", "d0 mod 64 on partition, d0 floordiv 64, d1"),
    ],
)
def test_what_no_kernel_converts_on_chip_goes_through_hbm(shape, first, second):
    t = f"tensor<{'x'.join(map(str, shape))}xf32>"
    text = f"""func.func @main(%x: {t}) -> {t} {{
      %a = layout.pin %x as #layout.tiled<({first}), space = "sbuf"> : {t}
      %b = arith.negf %a : {t}
      %c = layout.pin %b as #layout.tiled<({first}), space = "sbuf"> : {t}
      %d = layout.pin %c as #layout.tiled<({second}), space = "sbuf"> : {t}
      return %d : {t}
    }}"""
    x = np.random.default_rng(0).random(shape, np.float32)
    np.testing.assert_array_equal(layline.compile(text, target="trainium")(x), -x)
