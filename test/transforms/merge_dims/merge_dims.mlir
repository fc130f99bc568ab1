// RUN: layline-opt %s -p layline-merge-dims | FileCheck %s
// RUN: layline-opt %s -p layline-merge-dims,layline-merge-dims | FileCheck %s

#rows = affine_map<(s, h, d, k) -> (s, k)>
#heads = affine_map<(s, h, d, k) -> (s, h, d)>
#all = affine_map<(s, h, d) -> (s, h, d)>

// The constant is stored as (h, k, d), and is transposed to let h and d merge.
// CHECK-LABEL: @projection
// CHECK-DAG:   %[[W:.*]] = arith.constant dense<{{\[\[}}1, 2], [3, 4], [5, 6], [7, 8]]> : tensor<4x2xi32>
// CHECK-DAG:   %[[B:.*]] = tensor.collapse_shape %bias {{.*}} into tensor<4xi32>
// CHECK:       %[[R:.*]] = nn.fused -> tensor<5x4xi32>
// CHECK:       ["parallel", "parallel", "reduction"]} ins(%x, %[[W]] :
// CHECK:       ins(%{{.*}}, %[[B]] :
// CHECK:       tensor.expand_shape %[[R]] {{.*}} into tensor<5x2x2xi32>
func.func @projection(%x: tensor<5x2xi32>, %bias: tensor<2x2xi32>) -> tensor<5x2x2xi32> {
  %w = arith.constant dense<[[[1, 3], [2, 4]], [[5, 7], [6, 8]]]> : tensor<2x2x2xi32>
  %zeros = arith.constant dense<0> : tensor<5x2x2xi32>
  %e = tensor.empty() : tensor<5x2x2xi32>
  %r = nn.fused -> tensor<5x2x2xi32> {
    %p = linalg.generic {indexing_maps = [#rows, affine_map<(s, h, d, k) -> (h, k, d)>, #heads],
        iterator_types = ["parallel", "parallel", "parallel", "reduction"]}
        ins(%x, %w : tensor<5x2xi32>, tensor<2x2x2xi32>) outs(%zeros : tensor<5x2x2xi32>) {
    ^bb0(%a: i32, %b: i32, %c: i32):
      %m = arith.muli %a, %b : i32
      %s = arith.addi %c, %m : i32
      linalg.yield %s : i32
    } -> tensor<5x2x2xi32>
    %q = linalg.generic {indexing_maps = [#all, affine_map<(s, h, d) -> (h, d)>, #all],
        iterator_types = ["parallel", "parallel", "parallel"]}
        ins(%p, %bias : tensor<5x2x2xi32>, tensor<2x2xi32>) outs(%e : tensor<5x2x2xi32>) {
    ^bb0(%a: i32, %b: i32, %c: i32):
      %s = arith.addi %a, %b : i32
      linalg.yield %s : i32
    } -> tensor<5x2x2xi32>
    nn.yield %q : tensor<5x2x2xi32>
  }
  return %r : tensor<5x2x2xi32>
}

// CHECK-LABEL: @dynamic_loops_stay
// CHECK-NOT:   tensor.collapse_shape
// CHECK:       ["parallel", "parallel", "parallel", "reduction"]
func.func @dynamic_loops_stay(%x: tensor<5x2xi32>, %w: tensor<?x2x2xi32>, %c: tensor<5x?x2xi32>) -> tensor<5x?x2xi32> {
  %r = linalg.generic {indexing_maps = [#rows, affine_map<(s, h, d, k) -> (h, d, k)>, #heads],
      iterator_types = ["parallel", "parallel", "parallel", "reduction"]}
      ins(%x, %w : tensor<5x2xi32>, tensor<?x2x2xi32>) outs(%c : tensor<5x?x2xi32>) {
  ^bb0(%a: i32, %b: i32, %out: i32):
    %m = arith.muli %a, %b : i32
    %s = arith.addi %out, %m : i32
    linalg.yield %s : i32
  } -> tensor<5x?x2xi32>
  return %r : tensor<5x?x2xi32>
}

// CHECK-LABEL: @inverse_views_cancel
// CHECK-NEXT:  return %x
func.func @inverse_views_cancel(%x: tensor<6xf32>) -> tensor<6xf32> {
  %a = tensor.expand_shape %x [[0, 1]] output_shape [2, 3] : tensor<6xf32> into tensor<2x3xf32>
  %b = tensor.collapse_shape %a [[0, 1]] : tensor<2x3xf32> into tensor<6xf32>
  return %b : tensor<6xf32>
}

// The bias tells the two loops over queries apart, so only those over keys merge.
// CHECK-LABEL: @attention_over_pixels
// CHECK:       nn.attention
// CHECK:       tensor<2x3x8xf32>, tensor<20x8xf32>, tensor<20x8xf32> -> tensor<2x3x8xf32>
func.func @attention_over_pixels(%q: tensor<2x3x8xf32>, %k: tensor<4x5x8xf32>, %b: tensor<3x4x5xf32>) -> tensor<2x3x8xf32> {
  %o = nn.attention %q, %k, %k extras(%b : tensor<3x4x5xf32>) maps [
      affine_map<(y, x, i, j, d, e) -> (y, x, d)>, affine_map<(y, x, i, j, d, e) -> (i, j, d)>,
      affine_map<(y, x, i, j, d, e) -> (i, j, e)>, affine_map<(y, x, i, j, d, e) -> (x, i, j)>,
      affine_map<(y, x, i, j, d, e) -> (y, x, e)>] {
  ^bb0(%score: f32, %bias: f32):
    %biased = arith.addf %score, %bias : f32
    nn.yield %biased : f32
  } : tensor<2x3x8xf32>, tensor<4x5x8xf32>, tensor<4x5x8xf32> -> tensor<2x3x8xf32>
  return %o : tensor<2x3x8xf32>
}
