// RUN: layline-opt %s -p layline-decompose --split-input-file --verify-diagnostics | filecheck %s

// Narrow floats are summed in f32, and rounded once.
// CHECK-LABEL: @softmax
// CHECK-NOT: nn.
// CHECK: arith.maxnumf {{.*}} : f32
// CHECK: math.exp {{.*}} : f32
// CHECK: arith.addf {{.*}} : f32
// CHECK: arith.truncf {{.*}} : f32 to bf16
// CHECK-NOT: nn.
func.func @softmax(%x: tensor<?x8xbf16>) -> tensor<?x8xbf16> {
  %y = nn.softmax %x axes [1] : tensor<?x8xbf16> -> tensor<?x8xbf16>
  return %y : tensor<?x8xbf16>
}

// The group is dissolved, and the result keeps its layout.
// CHECK-LABEL: @group
// CHECK-NOT: nn.
// CHECK: math.rsqrt
// CHECK: %[[Y:.*]] = layout.convert {{.*}} to tensor<4x8xf32, #layout.tiled<(d1, d0)>>
// CHECK-NEXT: return %[[Y]]
!columns = tensor<4x8xf32, #layout.tiled<(d1, d0)>>
func.func @group(%x: tensor<4x8xf32>) -> !columns {
  %y = nn.fused -> !columns {
    %n = nn.rms_norm %x axes [1] epsilon 1.0e-05 : tensor<4x8xf32> -> !columns
    nn.yield %n : !columns
  }
  return %y : !columns
}
