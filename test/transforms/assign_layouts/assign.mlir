// RUN: layline-opt %s --split-input-file --verify-diagnostics \
// RUN:   -p 'layline-simplify,layline-assign-layouts{machine=avx512}' | filecheck %s

// A tensor is converted once, however many ops want it in the other layout.
// CHECK-LABEL: @shared_conversion
// CHECK-SAME: layout.assigned = "cpu", layout.conversions = 2 :
// CHECK: %[[T:.*]] = layout.convert %x : tensor<64x64xf32> to tensor<64x64xf32, #layout.tiled<(d1, d0)>>
// CHECK-NEXT: layout.pin %[[T]]
// CHECK-NEXT: layout.pin %[[T]]
// CHECK: layout.convert %{{.*}} to tensor<64x64xf32>
func.func @shared_conversion(%x: tensor<64x64xf32>) -> tensor<64x64xf32> {
  %a = layout.pin %x as #layout.tiled<(d1, d0)> : tensor<64x64xf32>
  %b = layout.pin %x as #layout.tiled<(d1, d0)> : tensor<64x64xf32>
  %sum = arith.addf %a, %b : tensor<64x64xf32>
  return %sum : tensor<64x64xf32>
}

// -----

// An encoding that the user wrote is a pin, and its producer stores that layout directly.
// CHECK-LABEL: @written_encoding
// CHECK-SAME: layout.conversions = 0 :
// CHECK: layout.pin %{{.*}} as #layout.tiled<(d1 floordiv 16, d0, d1 mod 16)>
#blocks = #layout.tiled<(d1 floordiv 16, d0, d1 mod 16)>
func.func @written_encoding(%x: tensor<8x64xf32>) -> tensor<8x64xf32> {
  %exp = math.exp %x : tensor<8x64xf32>
  %blocked = layout.convert %exp : tensor<8x64xf32> to tensor<8x64xf32, #blocks>
  %plain = layout.convert %blocked : tensor<8x64xf32, #blocks> to tensor<8x64xf32>
  %log = math.log %plain : tensor<8x64xf32>
  return %log : tensor<8x64xf32>
}

// -----

// A pad is free when its operand is stored with the halo already around it.
// CHECK-LABEL: @halo
// CHECK-SAME: layout.conversions = 0 :
// CHECK: -> tensor<8x32xf32, #layout.tiled<(d0, d1), pad = [1:1, 0:2], fill = 0.0>>
// CHECK-NEXT: tensor.pad
func.func @halo(%x: tensor<8x32xf32>) -> tensor<10x34xf32> {
  %zero = arith.constant 0.0 : f32
  %exp = math.exp %x : tensor<8x32xf32>
  %padded = tensor.pad %exp low[1, 0] high[1, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %zero : f32
  } : tensor<8x32xf32> to tensor<10x34xf32>
  return %padded : tensor<10x34xf32>
}

// -----

func.func @layout_of_another_target(%x: tensor<128xf32>) -> tensor<128xf32> {
  // expected-error @+1 {{this target cannot use the layout}}
  %y = layout.pin %x as #layout.tiled<(d0 on partition)> : tensor<128xf32>
  return %y : tensor<128xf32>
}
