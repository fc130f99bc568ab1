// RUN: layline-opt %s -p layline-pin-encodings,layline-pin-encodings --split-input-file --verify-diagnostics | filecheck %s

#columns = #layout.tiled<(d1, d0)>

// CHECK-LABEL: @signature(%x: tensor<4x8xf32>) -> tensor<4x8xf32>
// CHECK-NEXT: %[[X:.*]] = layout.pin %x as #layout.tiled<(d1, d0)> : tensor<4x8xf32>
// CHECK-NEXT: %y = math.exp %[[X]] : tensor<4x8xf32>
// CHECK-NEXT: %[[Y:.*]] = layout.pin %y as #layout.tiled<(d1, d0)> : tensor<4x8xf32>
// CHECK-NEXT: return %[[Y]]
func.func @signature(%x: tensor<4x8xf32, #columns>) -> tensor<4x8xf32, #columns> {
  %y = math.exp %x : tensor<4x8xf32, #columns>
  return %y : tensor<4x8xf32, #columns>
}

// A conversion leaves only the wish for its layout, and an empty tensor needs none.
// CHECK-LABEL: @conversion
// CHECK-NEXT: %[[X:.*]] = layout.pin %x as #layout.tiled<(d1, d0)>
// CHECK-NEXT: %e = tensor.empty() : tensor<4x8xf32>
// CHECK-NEXT: return %[[X]], %e
func.func @conversion(%x: tensor<4x8xf32>) -> (tensor<4x8xf32, #columns>, tensor<4x8xf32, #columns>) {
  %y = layout.convert %x : tensor<4x8xf32> to tensor<4x8xf32, #columns>
  %e = tensor.empty() : tensor<4x8xf32, #columns>
  return %y, %e : tensor<4x8xf32, #columns>, tensor<4x8xf32, #columns>
}

// -----

// expected-error @+1 {{the layout has 2 dimensions, but the tensor has 1}}
func.func @wrong_rank(%x: tensor<4xf32, #layout.tiled<(d1, d0)>>) {
  return
}
