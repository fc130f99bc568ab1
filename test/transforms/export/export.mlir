// RUN: layline-opt %s -p layline-export --split-input-file --verify-diagnostics | FileCheck %s

// A conversion is a copy into the physical shape, and generics read it through permutations.

#same = affine_map<(i, j) -> (i, j)>
!panels = tensor<4x16xf32, #layout.tiled<(d1 floordiv 8, d0, d1 mod 8)>>

// CHECK-LABEL: func.func @blocked(%x: tensor<4x16xf32>) -> tensor<4x16xf32> {
// CHECK: %[[PACKED:.*]] = linalg.generic
// CHECK-SAME: ins(%x : tensor<4x16xf32>) outs(%{{.*}} : tensor<2x4x8xf32>)
// CHECK: %[[NEGATED:.*]] = linalg.generic
// CHECK-SAME: [affine_map<(d0, d1, d2) -> (d1, d0, d2)>, affine_map<(d0, d1, d2) -> (d1, d0, d2)>]
// CHECK-SAME: ins(%[[PACKED]] : tensor<2x4x8xf32>) outs(%{{.*}} : tensor<2x4x8xf32>)
// CHECK: arith.negf
// CHECK: linalg.generic
// CHECK-SAME: ins(%[[NEGATED]] : tensor<2x4x8xf32>) outs(%{{.*}} : tensor<4x16xf32>)
// CHECK-NOT: linalg.generic
// CHECK: func.return
func.func @blocked(%x: tensor<4x16xf32>) -> tensor<4x16xf32> attributes {layout.assigned = "cpu"} {
  %packed = layout.convert %x : tensor<4x16xf32> to !panels
  %empty = tensor.empty() : !panels
  %negated = linalg.generic {indexing_maps = [#same, #same], iterator_types = ["parallel", "parallel"]}
      ins(%packed : !panels) outs(%empty : !panels) {
  ^bb0(%a: f32, %unused: f32):
    %b = arith.negf %a : f32
    linalg.yield %b : f32
  } -> !panels
  %y = layout.convert %negated : !panels to tensor<4x16xf32>
  return %y : tensor<4x16xf32>
}

// -----

// CHECK-LABEL: func.func @constants_are_packed
// CHECK: dense<{{.*}}1, 4], [2, 5], [3, 6]]> : tensor<3x2xi32>
// CHECK-NOT: tensor<2x3xi32, #layout
func.func @constants_are_packed() -> tensor<2x3xi32> {
  %w = arith.constant dense<[[1, 2, 3], [4, 5, 6]]> : tensor<2x3xi32, #layout.tiled<(d1, d0)>>
  %y = layout.convert %w : tensor<2x3xi32, #layout.tiled<(d1, d0)>> to tensor<2x3xi32>
  return %y : tensor<2x3xi32>
}

// -----

!halo = tensor<3x4xf32, #layout.tiled<(d1, d0), pad = [0:0, 1:2], fill = 0.0>>
!columns = tensor<3x7xf32, #layout.tiled<(d1, d0)>>

// CHECK-LABEL: func.func @a_halo_is_a_pad
// CHECK: tensor.pad %{{.*}} low[1, 0] high[2, 0]
// CHECK: tensor<4x3xf32> to tensor<7x3xf32>
func.func @a_halo_is_a_pad(%x: tensor<3x4xf32>) -> tensor<3x7xf32> {
  %zero = arith.constant 0.0 : f32
  %inner = layout.convert %x : tensor<3x4xf32> to !halo
  %padded = tensor.pad %inner low[0, 1] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %zero : f32
  } : !halo to !columns
  %y = layout.convert %padded : !columns to tensor<3x7xf32>
  return %y : tensor<3x7xf32>
}

// -----

// expected-error @below {{layline-export needs tensors: run it before bufferization}}
func.func @on_buffers(%x: memref<4xf32>) attributes {memory.bufferized} {
  return
}
