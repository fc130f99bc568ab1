// RUN: %roundtrip

// CHECK-LABEL: @structured
func.func @structured(%x: tensor<4x?xf32>, %r: tensor<4xf32>, %i: tensor<4xindex>) {
  // CHECK-NEXT: linalg.reduce ins(%x : tensor<4x?xf32>) outs(%r : tensor<4xf32>) dimensions = [1] (%[[IN:.*]]: f32, %[[OUT:.*]]: f32) {
  // CHECK-NEXT: arith.subf %[[OUT]], %[[IN]]
  %0 = linalg.reduce { arith.subf } ins(%x : tensor<4x?xf32>) outs(%r : tensor<4xf32>) dimensions = [1]
  // CHECK: linalg.reduce ins(%x, %x : {{.*}}) outs(%r, %r : {{.*}}) dimensions = [1]
  %1:2 = linalg.reduce ins(%x, %x : tensor<4x?xf32>, tensor<4x?xf32>)
      outs(%r, %r : tensor<4xf32>, tensor<4xf32>) dimensions = [1]
    (%a: f32, %b: f32, %c: f32, %d: f32) {
      %s = arith.addf %a, %c : f32
      %m = arith.maximumf %b, %d : f32
      linalg.yield %s, %m : f32, f32
    }
  // CHECK: linalg.map ins(%r, %r : tensor<4xf32>, tensor<4xf32>) outs(%r : tensor<4xf32>)
  // CHECK-NEXT: arith.mulf {{.*}} fastmath<fast>
  %2 = linalg.map { arith.mulf {fastmath = #arith.fastmath<fast>} }
    ins(%r, %r : tensor<4xf32>, tensor<4xf32>) outs(%r : tensor<4xf32>)
  // CHECK: linalg.map outs(%i : tensor<4xindex>) () {
  %3 = linalg.map outs(%i : tensor<4xindex>) () {
    %n = linalg.index 0 : index
    linalg.yield %n : index
  }
  // CHECK: linalg.transpose ins(%i : tensor<4xindex>) outs(%i : tensor<4xindex>) permutation = [0] {tag}
  %4 = linalg.transpose ins(%i : tensor<4xindex>) outs(%i : tensor<4xindex>) permutation = [0] {tag}
  // CHECK-NEXT: linalg.softmax dimension(1) ins(%x : tensor<4x?xf32>) outs(%x : tensor<4x?xf32>) -> tensor<4x?xf32>
  %5 = linalg.softmax dimension(1) ins(%x : tensor<4x?xf32>) outs(%x : tensor<4x?xf32>) -> tensor<4x?xf32>
  // CHECK-NEXT: linalg.generic {{.*}} attrs = {{ *}}{tag}
  // CHECK: } -> (tensor<4xf32>, tensor<4xindex>)
  %6:2 = linalg.generic {tag, indexing_maps = [affine_map<(d) -> (d)>, affine_map<(d) -> (d)>], iterator_types = ["parallel"]}
      outs(%r, %i : tensor<4xf32>, tensor<4xindex>) {
  ^bb0(%a: f32, %b: index):
    linalg.yield %a, %b : f32, index
  } -> (tensor<4xf32>, tensor<4xindex>)
  return
}

// CHECK-LABEL: @transposed_matmul
func.func @transposed_matmul(%a: tensor<4x4xbf16>, %c: tensor<4x4xf32>) {
  // CHECK-NEXT: linalg.matmul indexing_maps = [affine_map<(d0, d1, d2) -> (d2, d0)>,
  %0 = linalg.matmul indexing_maps = [affine_map<(m, n, k) -> (k, m)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>]
    ins(%a, %a : tensor<4x4xbf16>, tensor<4x4xbf16>) outs(%c : tensor<4x4xf32>) -> tensor<4x4xf32>
  return
}

// CHECK-LABEL: @shapes
func.func @shapes(%x: tensor<4x?xf32>, %s: tensor<2xi64>, %n: index, %p: tensor<2x?x2x?xf32>, %f: f32) {
  // CHECK-NEXT: tensor.reshape %x(%s) : (tensor<4x?xf32>, tensor<2xi64>) -> tensor<?x?xf32>
  %0 = tensor.reshape %x(%s) : (tensor<4x?xf32>, tensor<2xi64>) -> tensor<?x?xf32>
  // CHECK-NEXT: tensor.bitcast %x : tensor<4x?xf32> to tensor<4x?xi32>
  %1 = tensor.bitcast %x : tensor<4x?xf32> to tensor<4x?xi32>
  // CHECK-NEXT: tensor.empty(%n) {tag} : tensor<0x?xf32>
  %2 = tensor.empty(%n) {tag} : tensor<0x?xf32>
  // CHECK-NEXT: linalg.pack %x padding_value(%f : f32) inner_dims_pos = [0, 1] inner_tiles = [2, %n] into %p
  %3 = linalg.pack %x padding_value(%f : f32) inner_dims_pos = [0, 1] inner_tiles = [2, %n] into %p : tensor<4x?xf32> -> tensor<2x?x2x?xf32>
  // CHECK-NEXT: linalg.unpack %p inner_dims_pos = [0, 1] inner_tiles = [2, %n] into %x
  %4 = linalg.unpack %p inner_dims_pos = [0, 1] inner_tiles = [2, %n] into %x : tensor<2x?x2x?xf32> -> tensor<4x?xf32>
  // CHECK-NEXT: tensor.gather %x[%s] gather_dims([0, 1]) unique
  %5 = tensor.gather %x[%s] gather_dims([0, 1]) unique : (tensor<4x?xf32>, tensor<2xi64>) -> tensor<1x1xf32>
  // CHECK-NEXT: tensor.extract_slice %x[1, 0] [1, %n] [1, 1] : tensor<4x?xf32> to tensor<?xf32>
  %6 = tensor.extract_slice %x[1, 0] [1, %n] [1, 1] : tensor<4x?xf32> to tensor<?xf32>
  // CHECK-NEXT: tensor.from_elements %f : tensor<f32>
  %7 = tensor.from_elements %f : tensor<f32>
  // CHECK-NEXT: tensor.expand_shape %{{.*}} [] output_shape [1, 1]
  %8 = tensor.expand_shape %7 [] output_shape [1, 1] : tensor<f32> into tensor<1x1xf32>
  // CHECK-NEXT: tensor.pad %x nofold low[0, %n] high[1, 0]
  %9 = tensor.pad %x nofold low[0, %n] high[1, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %f : f32
  } : tensor<4x?xf32> to tensor<5x8xf32>
  // CHECK: tensor.generate %n {
  %10 = tensor.generate %n {
  ^bb0(%i: index):
    tensor.yield %i : index
  } : tensor<?xindex>
  return
}

// -----

// With no iterations, nothing is out of bounds.
// CHECK-LABEL: @empty_window
func.func @empty_window(%x: tensor<1xf32>, %w: tensor<3xf32>, %y: tensor<0xf32>) {
  // CHECK-NEXT: linalg.conv_1d
  %0 = linalg.conv_1d ins(%x, %w : tensor<1xf32>, tensor<3xf32>) outs(%y : tensor<0xf32>) -> tensor<0xf32>
  return
}
