// RUN: layline-opt %s -p layline-generalize,layline-set-precision,layline-set-precision | filecheck %s
// RUN: not layline-opt %s -p 'layline-set-precision{precision=f8}' 2>&1 | filecheck %s --check-prefix ERROR

// ERROR: unknown precision 'f8'; choose f32 or bf16

// A constant is rounded, and an argument is cast as it is read.
// CHECK: arith.constant dense<1.0{{.*}}> : tensor<4x4xbf16>
// CHECK: ins(%x, %{{.*}} : tensor<2x4xf32>, tensor<4x4xbf16>)
// CHECK: arith.truncf
// CHECK: arith.addf {{.*}} : f32
// A result that only products need is stored narrow.
// CHECK: outs(%{{.*}} : tensor<2x4xbf16>)
// CHECK: arith.truncf
// CHECK: : tensor<2x4xbf16>, tensor<4x4xbf16>)
// CHECK-NOT: arith.truncf
func.func @main(%x: tensor<2x4xf32>, %c: tensor<2x4xf32>) -> tensor<2x4xf32> {
  %w = arith.constant dense<1.001> : tensor<4x4xf32>
  %h = linalg.matmul ins(%x, %w : tensor<2x4xf32>, tensor<4x4xf32>) outs(%c : tensor<2x4xf32>) -> tensor<2x4xf32>
  %y = linalg.matmul ins(%h, %w : tensor<2x4xf32>, tensor<4x4xf32>) outs(%c : tensor<2x4xf32>) -> tensor<2x4xf32>
  return %y : tensor<2x4xf32>
}
