// RUN: %roundtrip
// RUN: layline-opt %s -p layline-decompose | filecheck %s --check-prefix LINALG

// LINALG-NOT: nn.
// LINALG: math.exp
// LINALG-NOT: nn.
// LINALG: math.rsqrt
// LINALG-NOT: nn.

// CHECK: nn.softmax %x axes [1] zero_masked : tensor<8x?xf32> -> tensor<8x?xf32>
// CHECK: nn.layer_norm %p axes [0, 1] epsilon 1.000000e-05 :
// CHECK: nn.fused -> tensor<8x?xf32> {
// CHECK-NEXT: nn.rms_norm %y axes [1] epsilon 1.000000e-02 :
// CHECK-NEXT: nn.scan %r axis 1 {
func.func @rows(%x: tensor<8x?xf32>) -> tensor<8x?xf32> {
  %p = nn.softmax %x axes [1] zero_masked : tensor<8x?xf32> -> tensor<8x?xf32>
  %y = nn.layer_norm %p axes [0, 1] epsilon 1.0e-05 : tensor<8x?xf32> -> tensor<8x?xf32>
  %z = nn.fused -> tensor<8x?xf32> {
    %r = nn.rms_norm %y axes [1] epsilon 1.0e-02 : tensor<8x?xf32> -> tensor<8x?xf32>
    %s = nn.scan %r axis 1 {
    ^bb0(%total: f32, %next: f32):
      %sum = arith.addf %total, %next : f32
      nn.yield %sum : f32
    } : tensor<8x?xf32> -> tensor<8x?xf32>
    nn.yield %s : tensor<8x?xf32>
  }
  return %z : tensor<8x?xf32>
}

// CHECK: nn.attention %q, %k, %k extras(%mask : tensor<16xf32>) maps [
// CHECK: } : tensor<4x8xf32>, tensor<16x8xf32>, tensor<16x8xf32> -> tensor<4x8xf32>
func.func @attention(%q: tensor<4x8xf32>, %k: tensor<16x8xf32>, %mask: tensor<16xf32>) -> tensor<4x8xf32> {
  %o = nn.attention %q, %k, %k extras(%mask : tensor<16xf32>) maps [
      affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>,
      affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (j)>,
      affine_map<(i, j, d, e) -> (i, e)>] {
  ^bb0(%score: f32, %bias: f32):
    %masked = arith.addf %score, %bias : f32
    nn.yield %masked : f32
  } : tensor<4x8xf32>, tensor<16x8xf32>, tensor<16x8xf32> -> tensor<4x8xf32>
  return %o : tensor<4x8xf32>
}
