// RUN: layline-opt %s --print-debuginfo | filecheck %s

#early = loc("model.py":3:1)

// CHECK: func.func @main(%x: f32 loc("model.py":3:1))
func.func @main(%x: f32 loc(#early)) -> f32 {
  // An op without a location gets its place in this file.
  // CHECK-NEXT: arith.negf %x : f32 loc("{{.*}}locations.mlir":9:3)
  %0 = arith.negf %x : f32
  // CHECK-NEXT: loc(callsite("layer.py":7:2 at "model.py":3:1))
  %1 = arith.negf %0 : f32 loc(#late)
  // CHECK-NEXT: loc(fused<"why">["a.py":1:2, "jit(f)/neg"("b.py":4:0)])
  %2 = arith.negf %1 : f32 loc(fused<"why">["a.py":1:2 to 3:4, "jit(f)/neg"("b.py":4)])
  return %2 : f32
}

#inner = loc("layer.py":7:2)
#late = loc(callsite(#inner at #early))
