// RUN: layline-opt %s -p layline-simplify-shapes | FileCheck %s
// RUN: layline-opt %s -p layline-simplify-shapes,layline-simplify-shapes | FileCheck %s

// An inferred size cancels, so the reshape only splits a dimension.
// CHECK-LABEL: @inferred_size
// CHECK:       %[[N:.*]] = tensor.dim %x
// CHECK-NEXT:  %[[R:.*]] = tensor.expand_shape %x {{.*}} output_shape [%[[N]], 4, 8]
// CHECK-NEXT:  return %[[R]]
func.func @inferred_size(%x: tensor<?x32xf32>) -> tensor<?x4x8xf32> {
  %c0 = arith.constant 0 : index
  %c8 = arith.constant 8 : index
  %c32 = arith.constant 32 : index
  %n = tensor.dim %x, %c0 : tensor<?x32xf32>
  %valid = arith.cmpi sge, %n, %c0 : index
  cf.assert %valid, "negative size"
  %total = arith.muli %n, %c32 : index
  %known = arith.muli %n, %c8 : index
  %inferred = arith.divsi %total, %known : index
  %shape = tensor.from_elements %n, %inferred, %c8 : tensor<3xindex>
  %r = tensor.reshape %x(%shape) : (tensor<?x32xf32>, tensor<3xindex>) -> tensor<?x4x8xf32>
  return %r : tensor<?x4x8xf32>
}

// An equality is checked once, and from then on both sizes are one value.
// CHECK-LABEL: @learned_equality
// CHECK:       %[[N:.*]] = tensor.dim %x
// CHECK:       cf.assert %{{.*}}, "first"
// CHECK-NOT:   cf.assert
// CHECK:       tensor.empty(%[[N]], %[[N]])
func.func @learned_equality(%x: tensor<?xf32>, %y: tensor<?xf32>) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %m = tensor.dim %y, %c0 : tensor<?xf32>
  %r = tensor.empty(%n, %m) : tensor<?x?xf32>
  %same = arith.cmpi eq, %n, %m : index
  cf.assert %same, "first"
  %again = arith.cmpi eq, %m, %n : index
  cf.assert %again, "second"
  return %r : tensor<?x?xf32>
}

// CHECK-LABEL: @dynamic_broadcast
// CHECK:       linalg.generic {{.*}} ins(%x : tensor<?xf32>)
// CHECK-NOT:   tensor.extract
func.func @dynamic_broadcast(%x: tensor<?xf32>) -> tensor<?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %x, %c0 : tensor<?xf32>
  %init = tensor.empty(%n) : tensor<?xf32>
  %r = linalg.generic {indexing_maps = [affine_map<(i) -> (i)>], iterator_types = ["parallel"]}
      outs(%init : tensor<?xf32>) {
  ^bb0(%out: f32):
    %i = linalg.index 0 : index
    %single = arith.cmpi eq, %n, %c1 : index
    %j = arith.select %single, %c0, %i : index
    %element = tensor.extract %x[%j] : tensor<?xf32>
    linalg.yield %element : f32
  } -> tensor<?xf32>
  return %r : tensor<?xf32>
}

// A size that is known only at run time is checked as soon as it exists.
// CHECK-LABEL: @size_from_data
// CHECK:       tensor.extract
// CHECK:       cf.assert %{{.*}}, "wrong shape for tensor.empty: size 0 must not be negative (expected n >= 0)"
// CHECK-NEXT:  tensor.empty(%n)
func.func @size_from_data(%sizes: tensor<index>) -> tensor<?xf32> {
  %n = tensor.extract %sizes[] : tensor<index>
  %r = tensor.empty(%n) : tensor<?xf32>
  return %r : tensor<?xf32>
}

// CHECK-LABEL: @casts_cancel
// CHECK-NEXT:  return %x
func.func @casts_cancel(%x: tensor<4xf32>) -> tensor<4xf32> {
  %loose = tensor.cast %x : tensor<4xf32> to tensor<?xf32>
  %unranked = tensor.cast %loose : tensor<?xf32> to tensor<*xf32>
  %r = tensor.cast %unranked : tensor<*xf32> to tensor<4xf32>
  return %r : tensor<4xf32>
}

// CHECK-LABEL: @unknown_op_keeps_its_types
// CHECK-NEXT:  %[[LOOSE:.*]] = tensor.cast %x
// CHECK-NEXT:  "test.op"(%[[LOOSE]]) : (tensor<?xf32>) -> tensor<?xf32>
func.func @unknown_op_keeps_its_types(%x: tensor<4xf32>) -> tensor<?xf32> {
  %loose = tensor.cast %x : tensor<4xf32> to tensor<?xf32>
  %r = "test.op"(%loose) : (tensor<?xf32>) -> tensor<?xf32>
  return %r : tensor<?xf32>
}
