// RUN: layline-opt %s --split-input-file --verify-diagnostics

func.func @missing_digit(%x: tensor<4xf32>) {
  // expected-error @+1 {{the factors of d0 do not make up the dimension exactly once}}
  %y = layout.pin %x as #layout.tiled<(d0 floordiv 4, d0 mod 2)> : tensor<4xf32>
  return
}

// -----

func.func @repeated_dimension(%x: tensor<4xf32>) {
  // expected-error @+1 {{the factors of d0 do not make up}}
  %y = layout.pin %x as #layout.tiled<(d0, d0)> : tensor<4xf32>
  return
}

// -----

func.func @empty_factor(%x: tensor<4xf32>) {
  // expected-error @+1 {{size must be positive}}
  %y = layout.pin %x as #layout.tiled<(d0, d0 mod 0)> : tensor<4xf32>
  return
}

// -----

func.func @not_a_dimension(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected a dimension}}
  %y = layout.pin %x as #layout.tiled<(x)> : tensor<4xf32>
  return
}

// -----

func.func @unknown_option(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected 'pad', 'fill' or 'space'}}
  %y = layout.pin %x as #layout.tiled<(d0), halo = 1> : tensor<4xf32>
  return
}

// -----

func.func @padding_rank(%x: tensor<4xf32>) {
  // expected-error @+1 {{padding has 2 entries for 1 dimensions}}
  %y = layout.pin %x as #layout.tiled<(d0), pad = [1:1, 1:1]> : tensor<4xf32>
  return
}

// -----

func.func @negative_padding(%x: tensor<4xf32>) {
  // expected-error @+1 {{padding cannot be negative}}
  %y = layout.pin %x as #layout.tiled<(d0), pad = [-1:1]> : tensor<4xf32>
  return
}

// -----

func.func @pin_rank(%x: tensor<4xf32>) {
  // expected-error @+1 {{the layout has 2 dimensions, but the tensor has 1}}
  %y = layout.pin %x as #layout.tiled<(d0, d1)> : tensor<4xf32>
  return
}

// -----

func.func @pin_changes_type(%x: tensor<4xf32>) {
  // expected-error @+1 {{must have one type}}
  %y = "layout.pin"(%x) <{layout = #layout.tiled<(d0)>}> : (tensor<4xf32>) -> tensor<?xf32>
  return
}

// -----

func.func @convert_rank(%x: tensor<4xf32>) {
  // expected-error @+1 {{the layout has 2 dimensions}}
  %y = layout.convert %x : tensor<4xf32> to tensor<4xf32, #layout.tiled<(d1, d0)>>
  return
}

// -----

func.func @convert_changes_shape(%x: tensor<4xf32>) {
  // expected-error @+1 {{one shape and element type}}
  %y = layout.convert %x : tensor<4xf32> to tensor<5xf32>
  return
}

// -----

func.func @convert_to_other_encoding(%x: tensor<4xf32>) {
  // expected-error @+1 {{is not a layout}}
  %y = layout.convert %x : tensor<4xf32> to tensor<4xf32, "sparse">
  return
}
