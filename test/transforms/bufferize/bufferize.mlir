// RUN: layline-opt %s -p layline-bufferize --split-input-file | filecheck %s
// RUN: layline-opt %s -p layline-bufferize,cse,dce,canonicalize,layline-bufferize --split-input-file | filecheck %s --check-prefix AGAIN

// Equal ops share a kernel, a dying input is overwritten, and the result is written directly.
// CHECK-LABEL: func.func @chain(%x: memref<8xf32>, %s: f32) -> memref<8xf32>
// CHECK-NEXT:    %a = memref.alloc() : memref<8xf32>
// CHECK-NEXT:    memory.launch @elementwise_0(%x, %s : memref<8xf32>, f32) outs(%a : memref<8xf32>)
// CHECK-NEXT:    memory.launch @elementwise_0(%a, %s : memref<8xf32>, f32) outs(%a : memref<8xf32>)
// CHECK-NEXT:    func.return %a
// CHECK:       func.func private @elementwise_0({{.*}}: tensor<8xf32>, {{.*}}: f32) -> tensor<8xf32>
// CHECK-NEXT:    tensor.empty()
// CHECK-NEXT:    arith.constant 1.0
// CHECK-NEXT:    linalg.generic {{.*}} {note = "kept"}
// CHECK-NOT:   func.func
// AGAIN-LABEL: func.func @chain
// AGAIN-COUNT-2: memory.launch @elementwise_0
// AGAIN:       func.func private @elementwise_0({{.*}}: tensor<8xf32>
#id = affine_map<(i) -> (i)>
func.func @chain(%x: tensor<8xf32>, %s: f32) -> tensor<8xf32> {
  %one = arith.constant 1.0 : f32
  %e = tensor.empty() : tensor<8xf32>
  %a = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
      ins(%x : tensor<8xf32>) outs(%e : tensor<8xf32>) attrs = {note = "kept"} {
  ^bb0(%in: f32, %out: f32):
    %scaled = arith.mulf %in, %s : f32
    %sum = arith.addf %scaled, %one : f32
    linalg.yield %sum : f32
  } -> tensor<8xf32>
  %b = linalg.generic {indexing_maps = [#id, #id], iterator_types = ["parallel"]}
      ins(%a : tensor<8xf32>) outs(%x : tensor<8xf32>) attrs = {note = "kept"} {
  ^bb0(%in: f32, %out: f32):
    %scaled = arith.mulf %in, %s : f32
    %sum = arith.addf %scaled, %one : f32
    linalg.yield %sum : f32
  } -> tensor<8xf32>
  func.return %b : tensor<8xf32>
}

// -----

// Sizes are logical, buffers are physical, and a reshape is a view.
// CHECK-LABEL: func.func @layouts(%x: memref<?x6xf32>) -> memref<?x2x3xf32>
// CHECK:         %[[ROWS:.*]] = memref.dim %x
// CHECK:         cf.assert {{.*}} "a tensor's size is negative or too large"
// CHECK:         %tiled = memref.alloc(%{{.*}}) : memref<?x6x4xf32>
// CHECK-NEXT:    memory.launch @convert_0(%x : memref<?x6xf32>) outs(%tiled : memref<?x6x4xf32>) sizes(%[[ROWS]], %[[ROWS]])
// CHECK-NEXT:    %p = memref.alloc(%[[ROWS]]) : memref<?x6xf32>
// CHECK-NEXT:    memory.launch @softmax_0(%tiled : memref<?x6x4xf32>) outs(%p : memref<?x6xf32>)
// CHECK-NEXT:    %[[VIEW:.*]] = memory.view %p sizes(%[[ROWS]]) : memref<?x6xf32> to memref<?x2x3xf32>
// CHECK-NEXT:    func.return %[[VIEW]]
!tiled = tensor<?x6xf32, #layout.tiled<(d0 floordiv 4, d1, d0 mod 4)>>
func.func @layouts(%x: tensor<?x6xf32>) -> tensor<?x2x3xf32> {
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x6xf32>
  %tiled = layout.convert %x : tensor<?x6xf32> to !tiled
  %p = nn.softmax %tiled axes [1] : !tiled -> tensor<?x6xf32>
  %r = tensor.expand_shape %p [[0], [1, 2]] output_shape [%rows, 2, 3] : tensor<?x6xf32> into tensor<?x2x3xf32>
  func.return %r : tensor<?x2x3xf32>
}

// -----

// A constant is packed once for each layout, and never converted at run time.
// CHECK-LABEL: func.func @constants
// CHECK-NEXT:    memory.constant {{.*}} : tensor<1x2xf32, #layout.tiled<(d1, d0)>> to memref<2x1xf32>
// CHECK-NEXT:    memory.constant {{.*}} : tensor<1x2xf32> to memref<1x2xf32>
// CHECK-NOT:     memory.constant
// CHECK-NOT:     @convert
// CHECK:         memory.launch @copy_0
!columns = tensor<1x2xf32, #layout.tiled<(d1, d0)>>
func.func @constants() -> (tensor<1x2xf32>, tensor<1x2xf32>, tensor<1x2xf32>) {
  %w = arith.constant dense<[[1.0, 2.0]]> : tensor<1x2xf32>
  %once = layout.convert %w : tensor<1x2xf32> to !columns
  %twice = layout.convert %w : tensor<1x2xf32> to !columns
  %a = nn.softmax %once axes [1] : !columns -> tensor<1x2xf32>
  %b = nn.softmax %twice axes [1] : !columns -> tensor<1x2xf32>
  func.return %a, %b, %w : tensor<1x2xf32>, tensor<1x2xf32>, tensor<1x2xf32>
}

// -----

// The first update would write an argument, so it works on a copy. The second is in place.
// CHECK-LABEL: func.func @updates
// CHECK-NEXT:    %[[COPY:.*]] = memref.alloc()
// CHECK-NEXT:    memory.launch @copy_0(%whole : memref<8xf32>) outs(%[[COPY]] :
// CHECK-NEXT:    memory.launch @insert_slice_0(%part, %[[COPY]] : {{.*}}) outs(%[[COPY]] :
// CHECK-NEXT:    memory.launch @insert_slice_1(%part, %[[COPY]] : {{.*}}) outs(%[[COPY]] :
// CHECK-NEXT:    func.return %[[COPY]]
func.func @updates(%whole: tensor<8xf32>, %part: tensor<2xf32>) -> tensor<8xf32> {
  %a = tensor.insert_slice %part into %whole[0] [2] [1] : tensor<2xf32> into tensor<8xf32>
  %b = tensor.insert_slice %part into %a[4] [2] [1] : tensor<2xf32> into tensor<8xf32>
  func.return %b : tensor<8xf32>
}

// -----

// CHECK-LABEL: func.func @extract
// CHECK:         %[[INSIDE:.*]] = arith.cmpi ult, %i
// CHECK-NEXT:    cf.assert %[[INSIDE]], "the index is out of range for dimension 0"
// CHECK-NEXT:    %element = memref.load %x[%i]
func.func @extract(%x: tensor<8xf32>, %i: index) -> f32 {
  %element = tensor.extract %x[%i] : tensor<8xf32>
  func.return %element : f32
}

// -----

// The first pad is already in its operand's layout. The second has another fill.
// CHECK-LABEL: func.func @pads
// CHECK-NEXT:    %halo = memref.alloc() : memref<6xf32>
// CHECK-NEXT:    memory.launch @convert_0
// CHECK-NEXT:    %ones = memref.alloc() : memref<6xf32>
// CHECK-NEXT:    memory.launch @pad_0
// CHECK-NEXT:    func.return %halo, %ones
!halo = tensor<4xf32, #layout.tiled<(d0), pad = [1:1], fill = 0.0>>
func.func @pads(%x: tensor<4xf32>) -> (tensor<6xf32>, tensor<6xf32>) {
  %zero = arith.constant 0.0 : f32
  %one = arith.constant 1.0 : f32
  %halo = layout.convert %x : tensor<4xf32> to !halo
  %zeros = tensor.pad %halo low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %zero : f32
  } : !halo to tensor<6xf32>
  %ones = tensor.pad %halo low[1] high[1] {
  ^bb0(%i: index):
    tensor.yield %one : f32
  } : !halo to tensor<6xf32>
  func.return %zeros, %ones : tensor<6xf32>, tensor<6xf32>
}
