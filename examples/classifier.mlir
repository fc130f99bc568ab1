// softmax(relu(x @ w1 + b1) @ w2), for any number of rows.
//
//   layline run examples/classifier.mlir --shape arg0=32x256 --check

#matrix = affine_map<(i, j) -> (i, j)>
#column = affine_map<(i, j) -> (j)>

func.func @main(%x: tensor<?x256xf32>, %w1: tensor<256x512xf32>, %b1: tensor<512xf32>,
                %w2: tensor<512x10xf32>) -> tensor<?x10xf32> {
  %zero = arith.constant 0.0 : f32
  %c0 = arith.constant 0 : index
  %rows = tensor.dim %x, %c0 : tensor<?x256xf32>

  %wide = tensor.empty(%rows) : tensor<?x512xf32>
  %wide_zeros = linalg.fill ins(%zero : f32) outs(%wide : tensor<?x512xf32>) -> tensor<?x512xf32>
  %product = linalg.matmul ins(%x, %w1 : tensor<?x256xf32>, tensor<256x512xf32>)
      outs(%wide_zeros : tensor<?x512xf32>) -> tensor<?x512xf32>
  %hidden = linalg.generic
      {indexing_maps = [#matrix, #column, #matrix], iterator_types = ["parallel", "parallel"]}
      ins(%product, %b1 : tensor<?x512xf32>, tensor<512xf32>) outs(%wide : tensor<?x512xf32>) {
  ^bb0(%value: f32, %bias: f32, %unused: f32):
    %sum = arith.addf %value, %bias : f32
    %relu = arith.maximumf %sum, %zero : f32
    linalg.yield %relu : f32
  } -> tensor<?x512xf32>

  %narrow = tensor.empty(%rows) : tensor<?x10xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%narrow : tensor<?x10xf32>) -> tensor<?x10xf32>
  %logits = linalg.matmul ins(%hidden, %w2 : tensor<?x512xf32>, tensor<512x10xf32>)
      outs(%zeros : tensor<?x10xf32>) -> tensor<?x10xf32>
  %probabilities = linalg.softmax dimension(1) ins(%logits : tensor<?x10xf32>)
      outs(%narrow : tensor<?x10xf32>) -> tensor<?x10xf32>
  return %probabilities : tensor<?x10xf32>
}
