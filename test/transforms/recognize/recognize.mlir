// RUN: layline-opt %s -p layline-generalize,layline-decompose,layline-recognize --remarks 2> %t | FileCheck %s
// RUN: FileCheck %s --check-prefix=REMARK < %t

// Each op is first spelled out in generics, and then found again.

// CHECK-LABEL: @norms
// CHECK-NEXT: %[[A:.*]] = nn.layer_norm %x axes [1, 2] epsilon 2.500000e-01
// CHECK-NEXT: %[[B:.*]] = nn.rms_norm %[[A]] axes [0] epsilon 5.000000e-01
// CHECK-NEXT: func.return %[[B]]
// REMARK: recognize.mlir:12:3: remark: recognised nn.layer_norm over axes [1, 2]
func.func @norms(%x: tensor<4x3x8xf32>) -> tensor<4x3x8xf32> {
  %a = nn.layer_norm %x axes [1, 2] epsilon 0.25 : tensor<4x3x8xf32> -> tensor<4x3x8xf32>
  %b = nn.rms_norm %a axes [0] epsilon 0.5 : tensor<4x3x8xf32> -> tensor<4x3x8xf32>
  return %b : tensor<4x3x8xf32>
}

// CHECK-LABEL: @attention
// CHECK-NOT: linalg.generic
// CHECK: nn.attention %q, %k, %v extras(%mask : tensor<4x6xf32>)
// CHECK-NEXT: ^bb0(%[[SCORE:.*]]: f32, %[[BIAS:.*]]: f32):
// CHECK-NEXT: arith.addf %[[SCORE]], %[[BIAS]]
// CHECK-NOT: linalg.generic
// REMARK: remark: recognised nn.attention
func.func @attention(%q: tensor<4x8xf32>, %k: tensor<8x6xf32>, %v: tensor<6x8xf32>, %mask: tensor<4x6xf32>) -> tensor<4x8xf32> {
  %no_scores = arith.constant dense<0.0> : tensor<4x6xf32>
  %no_result = arith.constant dense<0.0> : tensor<4x8xf32>
  %scores = linalg.matmul ins(%q, %k : tensor<4x8xf32>, tensor<8x6xf32>) outs(%no_scores : tensor<4x6xf32>) -> tensor<4x6xf32>
  %masked = arith.addf %scores, %mask : tensor<4x6xf32>
  %p = nn.softmax %masked axes [1] : tensor<4x6xf32> -> tensor<4x6xf32>
  %o = linalg.matmul ins(%p, %v : tensor<4x6xf32>, tensor<6x8xf32>) outs(%no_result : tensor<4x8xf32>) -> tensor<4x8xf32>
  return %o : tensor<4x8xf32>
}

// CHECK-LABEL: @probabilities_returned
// CHECK: nn.softmax
// CHECK-NOT: nn.attention
// REMARK: remark: not part of an attention: the probabilities have other users
func.func @probabilities_returned(%q: tensor<4x4xf32>) -> (tensor<4x4xf32>, tensor<4x4xf32>) {
  %zeros = arith.constant dense<0.0> : tensor<4x4xf32>
  %scores = linalg.matmul ins(%q, %q : tensor<4x4xf32>, tensor<4x4xf32>) outs(%zeros : tensor<4x4xf32>) -> tensor<4x4xf32>
  %p = nn.softmax %scores axes [1] : tensor<4x4xf32> -> tensor<4x4xf32>
  %o = linalg.matmul ins(%p, %q : tensor<4x4xf32>, tensor<4x4xf32>) outs(%zeros : tensor<4x4xf32>) -> tensor<4x4xf32>
  return %o, %p : tensor<4x4xf32>, tensor<4x4xf32>
}
