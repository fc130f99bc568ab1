// RUN: layline-opt %s -p 'layline-simplify,layline-cpu-winograd{machine=avx512}' --elide-constants \
// RUN:   | filecheck %s

// Tiles of 4x4 outputs: 7x7 of them, each transformed to 6x6 points.
// CHECK-LABEL: @pays
// CHECK: nn.fused -> tensor<7x7x6x6x64xf32>
// CHECK: arith.constant dense_resource<{{.*}}> : tensor<6x6x64x64xf32>
// CHECK: nn.fused -> tensor<7x7x6x6x64xf32>
// CHECK: nn.fused -> tensor<64x28x28xf32>
func.func @pays(%x: tensor<1x64x30x30xf32>, %y: tensor<1x64x28x28xf32>) -> tensor<1x64x28x28xf32> {
  %w = arith.constant dense_resource<wide> : tensor<64x64x3x3xf32>
  %r = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<1x64x30x30xf32>, tensor<64x64x3x3xf32>)
      outs(%y : tensor<1x64x28x28xf32>) -> tensor<1x64x28x28xf32>
  return %r : tensor<1x64x28x28xf32>
}

// With three channels the transforms would cost more than the products that they save.
// CHECK-LABEL: @too_few_channels
// CHECK-NOT: nn.fused
func.func @too_few_channels(%x: tensor<1x3x30x30xf32>, %y: tensor<1x64x28x28xf32>) -> tensor<1x64x28x28xf32> {
  %w = arith.constant dense_resource<narrow> : tensor<64x3x3x3xf32>
  %r = linalg.conv_2d_nchw_fchw ins(%x, %w : tensor<1x3x30x30xf32>, tensor<64x3x3x3xf32>)
      outs(%y : tensor<1x64x28x28xf32>) -> tensor<1x64x28x28xf32>
  return %r : tensor<1x64x28x28xf32>
}
