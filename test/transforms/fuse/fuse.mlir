// RUN: layline-opt %s -p layline-generalize,layline-simplify-shapes,layline-fuse,layline-fuse | FileCheck %s

// Each product has its own copy of the fill, and the later one takes the epilogue.
// CHECK-LABEL: @gated
// CHECK: %[[GATE:.*]] = nn.fused -> tensor<4x4xf32> {
// CHECK-NEXT: %[[ZEROS:.*]] = linalg.generic
// CHECK: linalg.generic {{.*}} ins(%x, %a : {{.*}}) outs(%[[ZEROS]] :
// CHECK-NOT: linalg.generic
// CHECK: nn.fused
// CHECK: %[[UP:.*]] = linalg.generic {{.*}} ins(%x, %b :
// CHECK: linalg.generic {{.*}} ins(%[[GATE]], %[[UP]] :
// CHECK-NEXT: ^bb0
// CHECK-NEXT: math.tanh
// CHECK-NEXT: arith.mulf
// CHECK-NOT: linalg.generic
// CHECK: func.return
func.func @gated(%x: tensor<4x4xf32>, %a: tensor<4x4xf32>, %b: tensor<4x4xf32>) -> tensor<4x4xf32> {
  %zeros = arith.constant dense<0.0> : tensor<4x4xf32>
  %gate = linalg.matmul ins(%x, %a : tensor<4x4xf32>, tensor<4x4xf32>) outs(%zeros : tensor<4x4xf32>) -> tensor<4x4xf32>
  %active = math.tanh %gate : tensor<4x4xf32>
  %up = linalg.matmul ins(%x, %b : tensor<4x4xf32>, tensor<4x4xf32>) outs(%zeros : tensor<4x4xf32>) -> tensor<4x4xf32>
  %y = arith.mulf %active, %up : tensor<4x4xf32>
  return %y : tensor<4x4xf32>
}

// CHECK-LABEL: @softmax
// CHECK: nn.fused
// CHECK: arith.negf
// CHECK: nn.softmax
// CHECK: math.log
// CHECK: nn.yield
func.func @softmax(%x: tensor<?x8xf32>) -> tensor<?x8xf32> {
  %negated = arith.negf %x : tensor<?x8xf32>
  %p = nn.softmax %negated axes [1] : tensor<?x8xf32> -> tensor<?x8xf32>
  %y = math.log %p : tensor<?x8xf32>
  return %y : tensor<?x8xf32>
}

// A reduction with two results takes its inits, and no epilogue.
// CHECK-LABEL: @argmax
// CHECK: %[[BOTH:.*]], %{{.*}} = nn.fused -> tensor<4xf32>, tensor<4xindex> {
// CHECK-COUNT-3: linalg.generic
// CHECK: nn.yield
// CHECK: linalg.generic {{.*}} ins(%[[BOTH]] :
func.func @argmax(%x: tensor<4x8xf32>) -> (tensor<4xf32>, tensor<4xindex>) {
  %lowest = arith.constant dense<0xFF800000> : tensor<4xf32>
  %first = arith.constant dense<0> : tensor<4xindex>
  %largest, %place = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<4x8xf32>) outs(%lowest, %first : tensor<4xf32>, tensor<4xindex>) {
  ^bb0(%in: f32, %best: f32, %at: index):
    %j = linalg.index 1 : index
    %better = arith.cmpf ogt, %in, %best : f32
    %new_best = arith.select %better, %in, %best : f32
    %new_at = arith.select %better, %j, %at : index
    linalg.yield %new_best, %new_at : f32, index
  } -> (tensor<4xf32>, tensor<4xindex>)
  %y = math.exp %largest : tensor<4xf32>
  return %y, %place : tensor<4xf32>, tensor<4xindex>
}
