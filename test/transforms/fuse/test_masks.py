from support import assert_same_results

from layline.reading import to_text

ATTENTION = """
func.func @main(%q: tensor<4x8xf32>, %k: tensor<16x8xf32>, %row: tensor<16xf32>)
    -> tensor<4x8xf32> {
  %empty = tensor.empty() : tensor<4x16xf32>
  %mask = linalg.broadcast ins(%row : tensor<16xf32>) outs(%empty : tensor<4x16xf32>)
      dimensions = [0]
  %o = nn.attention %q, %k, %k extras(%mask : tensor<4x16xf32>) maps [
      affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>,
      affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (i, j)>,
      affine_map<(i, j, d, e) -> (i, e)>] {
  ^bb0(%score: f32, %bias: f32):
    %masked = arith.addf %score, %bias : f32
    nn.yield %masked : f32
  } : tensor<4x8xf32>, tensor<16x8xf32>, tensor<16x8xf32> -> tensor<4x8xf32>
  return %o : tensor<4x8xf32>
}"""


def test_a_broadcast_mask_is_read_where_it_lies():
    fused = to_text(assert_same_results(ATTENTION, "layline-generalize,layline-fuse"))
    assert "extras(%row : tensor<16xf32>)" in fused
    assert "4x16" not in fused
