// RUN: layline-opt %s -p layline-bufferize --split-input-file --verify-diagnostics --allow-unregistered-dialect

func.func @not_simplified(%x: tensor<4xf32>) {
  // expected-error @+1 {{cannot bufferize 'arith.addf'; run layline-simplify first}}
  %y = arith.addf %x, %x : tensor<4xf32>
  func.return
}

// -----

func.func @unknown(%x: tensor<4xf32>) {
  // expected-error @+1 {{unsupported op 'other.sort' on tensors}}
  %y = "other.sort"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  func.return
}

// -----

// expected-error @+1 {{cannot bufferize the unranked type}}
func.func @unranked(%x: tensor<*xf32>) {
  func.return
}

// -----

// expected-error @+1 {{"sparse" is not a layout}}
func.func @encoding(%x: tensor<4xf32, "sparse">) {
  func.return
}

// -----

// expected-error @+1 {{must be one block}}
func.func @blocks(%x: tensor<4xf32>) {
  cf.br ^next
^next:
  func.return
}
