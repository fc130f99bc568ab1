// Sorts each column, squares the elements, and sorts each column again.

func.func @main(%x: tensor<64x32xf32>) -> tensor<64x32xf32> {
  %sorted = sorter.sort %x along 0 : tensor<64x32xf32> -> tensor<64x32xf32>
  %empty = tensor.empty() : tensor<64x32xf32>
  %squares = linalg.mul ins(%sorted, %sorted : tensor<64x32xf32>, tensor<64x32xf32>)
      outs(%empty : tensor<64x32xf32>) -> tensor<64x32xf32>
  %result = sorter.sort %squares along 0 : tensor<64x32xf32> -> tensor<64x32xf32>
  return %result : tensor<64x32xf32>
}
