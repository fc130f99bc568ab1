// RUN: layline-opt %s --split-input-file -p 'layline-unpad{mask=1}' --verify-diagnostics

// expected-error @below {{the mask cannot be arg1: there is no such argument}}
func.func @no_mask(%x: tensor<3x5xf32>) -> tensor<3x5xf32> {
  return %x : tensor<3x5xf32>
}

// -----

// expected-error @below {{a mask must be a tensor of batch x sequence, not tensor<3x5x5xi1>}}
func.func @square_mask(%x: tensor<3x5xf32>, %mask: tensor<3x5x5xi1>) -> tensor<3x5xf32> {
  return %x : tensor<3x5xf32>
}

// -----

// expected-error @below {{a mask must be a tensor of batch x sequence, not i1}}
func.func @scalar_mask(%x: tensor<3x5xf32>, %mask: i1) -> tensor<3x5xf32> {
  return %x : tensor<3x5xf32>
}
