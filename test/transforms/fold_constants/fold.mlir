// RUN: layline-opt %s -p layline-generalize,layline-fold-constants --allow-unregistered-dialect --split-input-file | FileCheck %s

// CHECK-LABEL: @whole_ops
// CHECK-NEXT: %[[C:.*]] = arith.constant dense<[4, 10]> : tensor<2xi32>
// CHECK-NEXT: func.return %[[C]]
func.func @whole_ops() -> tensor<2xi32> {
  %a = arith.constant dense<[1, 2]> : tensor<2xi32>
  %b = arith.constant dense<[4, 5]> : tensor<2xi32>
  %product = arith.muli %a, %b : tensor<2xi32>
  return %product : tensor<2xi32>
}

// -----

// A fill stays an op, and a reader takes its value.
// CHECK-LABEL: @fills
// CHECK-NOT: dense<
// CHECK: linalg.generic {{.*}} outs(%{{.*}} : tensor<1024x1024xf32>)
// CHECK: linalg.generic {{.*}} ins(%x : tensor<1024x1024xf32>)
// CHECK: arith.constant 2.500000e-01 : f32
// CHECK-NEXT: arith.mulf
func.func @fills(%x: tensor<1024x1024xf32>) -> (tensor<1024x1024xf32>, tensor<1024x1024xf32>) {
  %four = arith.constant 4.0 : f32
  %empty = tensor.empty() : tensor<1024x1024xf32>
  %fours = linalg.fill ins(%four : f32) outs(%empty : tensor<1024x1024xf32>) -> tensor<1024x1024xf32>
  %quarter = arith.divf %x, %fours : tensor<1024x1024xf32>
  return %fours, %quarter : tensor<1024x1024xf32>, tensor<1024x1024xf32>
}

// -----

// CHECK-LABEL: @cube
// CHECK: ^bb0(%[[X:.*]]: f32, %{{.*}}: f32):
// CHECK-NEXT: %[[SQUARE:.*]] = arith.mulf %[[X]], %[[X]]
// CHECK-NEXT: %[[CUBE:.*]] = arith.mulf %[[SQUARE]], %[[X]]
// CHECK-NEXT: linalg.yield %[[CUBE]]
func.func @cube(%x: tensor<8xf32>) -> tensor<8xf32> {
  %three = arith.constant dense<3> : tensor<8xi64>
  %cube = "math.fpowi"(%x, %three) : (tensor<8xf32>, tensor<8xi64>) -> tensor<8xf32>
  return %cube : tensor<8xf32>
}

// -----

// CHECK-LABEL: @unknown_ops
// CHECK: "other.op"
// CHECK: math.exp
func.func @unknown_ops() -> tensor<2xf32> {
  %a = arith.constant dense<[1.0, 2.0]> : tensor<2xf32>
  %unknown = "other.op"(%a) : (tensor<2xf32>) -> tensor<2xf32>
  %exp = math.exp %unknown : tensor<2xf32>
  return %exp : tensor<2xf32>
}
