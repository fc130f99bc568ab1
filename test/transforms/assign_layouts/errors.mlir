// RUN: layline-opt %s -p 'layline-assign-layouts{machine=avx512}' --verify-diagnostics

func.func @not_simplified(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
  // expected-error @+1 {{cannot lay out 'linalg.matmul'; run layline-simplify first}}
  %y = linalg.matmul ins(%a, %a : tensor<4x4xf32>, tensor<4x4xf32>) outs(%a : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}
