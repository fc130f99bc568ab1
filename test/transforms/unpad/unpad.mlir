// RUN: layline-opt %s --split-input-file -p 'layline-unpad{mask=1}' --verify-diagnostics | FileCheck %s
// RUN: layline-opt %s --split-input-file -p 'layline-unpad{mask=arg1},layline-unpad{mask=1}' | layline-opt --split-input-file | FileCheck %s

// CHECK-LABEL: @attention
// CHECK-SAME:  ragged.unpadded = [array<i64: 0>, array<i64: 0, 0, 1>]
// CHECK:       %offsets, %tokens = ragged.offsets %lengths
// CHECK:       ragged.map
// CHECK:       nn.rms_norm {{.*}} axes [1] {{.*}} -> tensor<?x8xf32>
// CHECK:       ragged.map {{.*}} sizes(%tokens) -> tensor<?x8xf32>
// CHECK:         nn.attention {{%\w+}}, {{%\w+}}, {{%\w+}} maps
// CHECK-NOT:   ragged.offsets
// CHECK:       arith.select
// CHECK:       return {{.*}} : tensor<3x5x8xf32>
// expected-remark @below {{padding is where the mask is 0: 1 op(s) run on packed tokens, and 1 on each sequence}}
func.func @attention(%x: tensor<3x5x8xf32>, %mask: tensor<3x5xi1>) -> tensor<3x5x8xf32> {
  %n = nn.rms_norm %x axes [2] epsilon 1.0e-05 : tensor<3x5x8xf32> -> tensor<3x5x8xf32>
  %y = nn.attention %n, %n, %n extras(%mask : tensor<3x5xi1>) maps [
      affine_map<(b, i, j, d, e) -> (b, i, d)>, affine_map<(b, i, j, d, e) -> (b, j, d)>,
      affine_map<(b, i, j, d, e) -> (b, j, e)>, affine_map<(b, i, j, d, e) -> (b, j)>,
      affine_map<(b, i, j, d, e) -> (b, i, e)>] {
  ^bb0(%score: f32, %real: i1):
    %low = arith.constant -1.0e+09 : f32
    %masked = arith.select %real, %score, %low : f32
    nn.yield %masked : f32
  } : tensor<3x5x8xf32>, tensor<3x5x8xf32>, tensor<3x5x8xf32> -> tensor<3x5x8xf32>
  return %y : tensor<3x5x8xf32>
}

// -----

// A bias of -30 leaves padded keys some weight.
// CHECK-LABEL: @weak_mask
// CHECK-NOT:   ragged.map
// CHECK:       nn.attention {{.*}} extras
// CHECK:       return
func.func @weak_mask(%x: tensor<3x5x8xf32>, %mask: tensor<3x5xi1>) -> tensor<3x5x8xf32> {
  // expected-remark @below {{kept dense: padded positions are read by nn.attention}}
  %n = nn.rms_norm %x axes [2] epsilon 1.0e-05 : tensor<3x5x8xf32> -> tensor<3x5x8xf32>
  // expected-remark @below {{kept dense: the mask does not provably give padded keys a weight of 0}}
  %y = nn.attention %n, %n, %n extras(%mask : tensor<3x5xi1>) maps [
      affine_map<(b, i, j, d, e) -> (b, i, d)>, affine_map<(b, i, j, d, e) -> (b, j, d)>,
      affine_map<(b, i, j, d, e) -> (b, j, e)>, affine_map<(b, i, j, d, e) -> (b, j)>,
      affine_map<(b, i, j, d, e) -> (b, i, e)>] {
  ^bb0(%score: f32, %real: i1):
    %low = arith.constant -30.0 : f32
    %masked = arith.select %real, %score, %low : f32
    nn.yield %masked : f32
  } : tensor<3x5x8xf32>, tensor<3x5x8xf32>, tensor<3x5x8xf32> -> tensor<3x5x8xf32>
  return %y : tensor<3x5x8xf32>
}

// -----

// CHECK-LABEL: @masked_sum
// CHECK-SAME:  ragged.unpadded = [array<i64: 0>]
// CHECK:       ragged.map {{.*}} -> tensor<3x8xf32>
// CHECK:         ragged.slice {{.*}} to tensor<?x8xf32>
// CHECK:         ragged.store {{.*}} into 0[{{%b.*}}] : tensor<8xf32>
func.func @masked_sum(%x: tensor<3x5x8xf32>, %mask: tensor<3x5xf32>) -> tensor<3x8xf32> {
  %zeros = arith.constant dense<0.0> : tensor<3x8xf32>
  %y = linalg.generic {
      indexing_maps = [affine_map<(b, s, d) -> (b, s, d)>, affine_map<(b, s, d) -> (b, s)>,
                       affine_map<(b, s, d) -> (b, d)>],
      iterator_types = ["parallel", "reduction", "parallel"]}
      ins(%x, %mask : tensor<3x5x8xf32>, tensor<3x5xf32>) outs(%zeros : tensor<3x8xf32>) {
  ^bb0(%value: f32, %weight: f32, %total: f32):
    %term = arith.mulf %value, %weight : f32
    %sum = arith.addf %total, %term : f32
    linalg.yield %sum : f32
  } -> tensor<3x8xf32>
  return %y : tensor<3x8xf32>
}

// -----

// CHECK-LABEL: @unknown_op
// CHECK:       nn.rms_norm {{.*}} -> tensor<3x5x8xf32>
// CHECK:       "test.op"
func.func @unknown_op(%x: tensor<3x5x8xf32>, %mask: tensor<3x5xi64>) -> tensor<3xf32> {
  %n = nn.rms_norm %x axes [2] epsilon 1.0e-05 : tensor<3x5x8xf32> -> tensor<3x5x8xf32>
  // expected-remark @below {{kept dense: nothing is known of how test.op treats positions}}
  %y = "test.op"(%n) : (tensor<3x5x8xf32>) -> tensor<3xf32>
  return %y : tensor<3xf32>
}
