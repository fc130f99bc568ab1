// RUN: layline-opt %s -p 'layline-assign-layouts{machine=avx512},layline-bufferize' | filecheck %s

// The cache takes the layout of its pin. It is written in place, and its result goes.
// CHECK-LABEL: func.func @main(
// CHECK-SAME:    %cache: memref<8x64xf32> {layout.state = 0 : i64, layout.stored = tensor<64x8xf32, #layout.tiled<(d1, d0)>>}
// CHECK-NOT:     memref.alloc
// CHECK:         memory.launch @insert_slice_0({{.*}}) outs(%cache : memref<8x64xf32>)
// CHECK-NEXT:    func.return
func.func @main(%cache: tensor<64x8xf32> {layout.state = 0}, %row: tensor<8xf32>, %at: index)
    -> tensor<64x8xf32> {
  %new = tensor.insert_slice %row into %cache[%at, 0] [1, 8] [1, 1]
    : tensor<8xf32> into tensor<64x8xf32>
  %pinned = layout.pin %new as #layout.tiled<(d1, d0)> : tensor<64x8xf32>
  return %pinned : tensor<64x8xf32>
}
