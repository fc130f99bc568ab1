// RUN: layline-opt %s -p layline-generalize,layline-absorb-views | FileCheck %s
// RUN: layline-opt %s -p layline-generalize,layline-absorb-views,layline-absorb-views | FileCheck %s

// The split into heads reaches back into the product, and the weight's transpose is only a map.
// CHECK-LABEL: @heads
// CHECK:       %[[W:.*]] = tensor.expand_shape %w {{.*}} into tensor<2x3x4xf32>
// CHECK:       %[[R:.*]] = linalg.generic
// CHECK-SAME:  (d0, d1, d2, d3) -> (d0, d3)>, affine_map<(d0, d1, d2, d3) -> (d1, d2, d3)>
// CHECK-SAME:  ins(%x, %[[W]] :
// CHECK-NOT:   tensor.expand_shape
// CHECK:       return %[[R]]
func.func @heads(%x: tensor<5x4xf32>, %w: tensor<6x4xf32>) -> tensor<5x2x3xf32> {
  %e = tensor.empty() : tensor<4x6xf32>
  %t = linalg.transpose ins(%w : tensor<6x4xf32>) outs(%e : tensor<4x6xf32>) permutation = [1, 0]
  %zeros = arith.constant dense<0.0> : tensor<5x6xf32>
  %p = linalg.matmul ins(%x, %t : tensor<5x4xf32>, tensor<4x6xf32>) outs(%zeros : tensor<5x6xf32>) -> tensor<5x6xf32>
  %r = tensor.expand_shape %p [[0], [1, 2]] output_shape [5, 2, 3] : tensor<5x6xf32> into tensor<5x2x3xf32>
  return %r : tensor<5x2x3xf32>
}

// CHECK-LABEL: @broadcast_weight
// CHECK-NOT:   tensor.empty
// CHECK:       linalg.generic {{.*}} ins(%x, %w : tensor<?x5x4xf32>, tensor<4x6xf32>) outs(%c :
func.func @broadcast_weight(%x: tensor<?x5x4xf32>, %w: tensor<4x6xf32>, %c: tensor<?x5x6xf32>) -> tensor<?x5x6xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?x5x4xf32>
  %e = tensor.empty(%n) : tensor<?x4x6xf32>
  %b = linalg.broadcast ins(%w : tensor<4x6xf32>) outs(%e : tensor<?x4x6xf32>) dimensions = [0]
  %r = linalg.batch_matmul ins(%x, %b : tensor<?x5x4xf32>, tensor<?x4x6xf32>) outs(%c : tensor<?x5x6xf32>) -> tensor<?x5x6xf32>
  return %r : tensor<?x5x6xf32>
}

// Slices become maps of what they read, and a concatenation maps of what it writes.
// CHECK-LABEL: @swap_halves
// CHECK-NEXT:  %[[E:.*]] = tensor.empty() : tensor<8xf32>
// CHECK:       %[[A:.*]] = linalg.generic {{.*}}(d0 + 4){{.*}}(d0 mod 4){{.*}} ins(%x, {{.*}} outs(%[[E]] :
// CHECK:       linalg.generic {{.*}}(d0 mod 4){{.*}}(d0 + 4){{.*}} ins(%x, {{.*}} outs(%[[A]] :
func.func @swap_halves(%x: tensor<8xf32>) -> tensor<8xf32> {
  %low = tensor.extract_slice %x[0] [4] [1] : tensor<8xf32> to tensor<4xf32>
  %high = tensor.extract_slice %x[4] [4] [1] : tensor<8xf32> to tensor<4xf32>
  %r = tensor.concat dim(0) %high, %low : (tensor<4xf32>, tensor<4xf32>) -> tensor<8xf32>
  return %r : tensor<8xf32>
}

// CHECK-LABEL: @pad_before_transpose
// CHECK-NOT:   linalg.generic
// CHECK:       %[[P:.*]] = tensor.pad %x low[0, 1] high[0, 2]
// CHECK:       linalg.generic {{.*}} ins(%[[P]] : tensor<3x7xf32>)
// CHECK:       math.exp
func.func @pad_before_transpose(%x: tensor<3x4xf32>) -> tensor<7x3xf32> {
  %zero = arith.constant 0.0 : f32
  %e = tensor.empty() : tensor<4x3xf32>
  %t = linalg.transpose ins(%x : tensor<3x4xf32>) outs(%e : tensor<4x3xf32>) permutation = [1, 0]
  %p = tensor.pad %t low[1, 0] high[2, 0] {
  ^bb0(%i: index, %j: index):
    tensor.yield %zero : f32
  } : tensor<4x3xf32> to tensor<7x3xf32>
  %r = linalg.exp ins(%p : tensor<7x3xf32>) outs(%p : tensor<7x3xf32>) -> tensor<7x3xf32>
  return %r : tensor<7x3xf32>
}

// The table is split along with the loop, so no index has to be put together again.
// CHECK-LABEL: @split_gather
// CHECK:       %[[T:.*]] = tensor.expand_shape %table {{.*}} into tensor<10x2x3xf32>
// CHECK-NOT:   arith.muli
// CHECK:       tensor.extract %[[T]][%{{.*}}, %{{.*}}, %{{.*}}]
func.func @split_gather(%table: tensor<10x6xf32>, %rows: tensor<4xindex>) -> tensor<4x2x3xf32> {
  %e = tensor.empty() : tensor<4x6xf32>
  %g = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i)>, affine_map<(i, j) -> (i, j)>],
      iterator_types = ["parallel", "parallel"]} ins(%rows : tensor<4xindex>) outs(%e : tensor<4x6xf32>) {
  ^bb0(%row: index, %out: f32):
    %j = linalg.index 1 : index
    %element = tensor.extract %table[%row, %j] : tensor<10x6xf32>
    linalg.yield %element : f32
  } -> tensor<4x6xf32>
  %r = tensor.expand_shape %g [[0], [1, 2]] output_shape [4, 2, 3] : tensor<4x6xf32> into tensor<4x2x3xf32>
  return %r : tensor<4x2x3xf32>
}

// CHECK-LABEL: @unused_argmax
// CHECK:       linalg.generic {{.*}} outs(%lowest : tensor<f32>)
// CHECK-NOT:   arith.select
func.func @unused_argmax(%x: tensor<6xf32>, %lowest: tensor<f32>, %first: tensor<index>) -> tensor<f32> {
  %r:2 = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> ()>, affine_map<(i) -> ()>],
      iterator_types = ["reduction"]} ins(%x : tensor<6xf32>) outs(%first, %lowest : tensor<index>, tensor<f32>) {
  ^bb0(%next: f32, %where: index, %best: f32):
    %i = linalg.index 0 : index
    %better = arith.cmpf ogt, %next, %best : f32
    %at = arith.select %better, %i, %where : index
    %max = arith.maximumf %next, %best : f32
    linalg.yield %at, %max : index, f32
  } -> (tensor<index>, tensor<f32>)
  return %r#1 : tensor<f32>
}

// CHECK-LABEL: @scan_loses_unit_dimensions
// CHECK:       nn.scan %{{.*}} axis 0
// CHECK:       tensor<6xf32> -> tensor<6xf32>
func.func @scan_loses_unit_dimensions(%x: tensor<1x6xf32>) -> tensor<1x6xf32> {
  %r = nn.scan %x axis 1 {
  ^bb0(%total: f32, %next: f32):
    %sum = arith.addf %total, %next : f32
    nn.yield %sum : f32
  } : tensor<1x6xf32> -> tensor<1x6xf32>
  return %r : tensor<1x6xf32>
}

// CHECK-LABEL: @pin_is_a_barrier
// CHECK:       %[[T:.*]] = linalg.generic
// CHECK:       %[[E:.*]] = tensor.expand_shape %[[T]]
// CHECK-NEXT:  layout.pin %[[E]] {{.*}} : tensor<1x4x3xf32>
func.func @pin_is_a_barrier(%x: tensor<1x3x4xf32>) -> tensor<1x4x3xf32> {
  %e = tensor.empty() : tensor<1x4x3xf32>
  %t = linalg.transpose ins(%x : tensor<1x3x4xf32>) outs(%e : tensor<1x4x3xf32>) permutation = [0, 2, 1]
  %r = layout.pin %t as #layout.tiled<(d0, d2, d1)> : tensor<1x4x3xf32>
  return %r : tensor<1x4x3xf32>
}
