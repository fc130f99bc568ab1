// RUN: layline-opt %s -p layline-generalize --split-input-file --verify-diagnostics | filecheck %s
// RUN: layline-opt %s -p layline-generalize --split-input-file --verify-diagnostics --print-debuginfo | filecheck %s --check-prefix LOC

// CHECK-LABEL: @named
// CHECK-NEXT: arith.constant dense<[1, 2]> : tensor<2xi8>
// CHECK-NEXT: linalg.generic {{.*}} iterator_types = ["parallel", "reduction"]}
// CHECK-NEXT: ^bb0(%[[A:.*]]: i8, %[[B:.*]]: i8, %[[C:.*]]: i32):
// CHECK-NEXT: arith.extsi %[[A]] : i8 to i32
// LOC: arith.muli {{.*}} loc("model.py":4:2)
// LOC: } -> tensor<4xi32> loc("model.py":4:2)
func.func @named(%a: tensor<4x2xi8>, %c: tensor<4xi32>) -> tensor<4xi32> {
  %b = arith.constant dense<[1, 2]> : tensor<2xi8>
  %r = linalg.matvec ins(%a, %b : tensor<4x2xi8>, tensor<2xi8>) outs(%c : tensor<4xi32>) -> tensor<4xi32> loc("model.py":4:2)
  return %r : tensor<4xi32>
}

// -----

// CHECK-LABEL: @calls
// CHECK-NEXT: %[[ONCE:.*]] = arith.negf %x
// CHECK-NEXT: %[[TWICE:.*]] = arith.negf %[[ONCE]]
// CHECK-NEXT: %[[R:.*]] = func.call @external(%[[TWICE]])
// CHECK-NEXT: return %[[R]]
// CHECK-NOT: @twice
// CHECK-NOT: @negate
// CHECK: func.func private @external
func.func @calls(%x: f32) -> f32 {
  %y = call @twice(%x) : (f32) -> f32
  %z = call @external(%y) : (f32) -> f32
  return %z : f32
}
func.func private @twice(%x: f32) -> f32 {
  %y = call @negate(%x) : (f32) -> f32
  %z = call @negate(%y) : (f32) -> f32
  return %z : f32
}
func.func private @negate(%x: f32) -> f32 {
  %y = arith.negf %x : f32
  return %y : f32
}
func.func private @external(f32) -> f32

// -----

// expected-error @below {{@forever is recursive}}
func.func @forever() {
  call @forever() : () -> ()
  return
}
