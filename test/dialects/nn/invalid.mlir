// RUN: layline-opt %s --split-input-file --verify-diagnostics

func.func @row_changes_shape(%x: tensor<4xf32>) {
  // expected-error @+1 {{one shape and element type}}
  %y = nn.softmax %x axes [0] : tensor<4xf32> -> tensor<5xf32>
  return
}

// -----

func.func @axis_out_of_range(%x: tensor<4xf32>) {
  // expected-error @+1 {{expected increasing axes from 0 to 0}}
  %y = nn.rms_norm %x axes [1] epsilon 0.1 : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @axes_out_of_order(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{expected increasing axes}}
  %y = nn.softmax %x axes [1, 0] : tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @integer_rows(%x: tensor<4x4xi32>) {
  // expected-error @+1 {{expected floating-point elements}}
  %y = nn.layer_norm %x axes [0] epsilon 0.1 : tensor<4x4xi32> -> tensor<4x4xi32>
  return
}

// -----

func.func @scan_arguments(%x: tensor<4xf32>) {
  // expected-error @+1 {{the region must take (f32, f32)}}
  %y = nn.scan %x axis 0 { ^bb0(%a: f32): nn.yield %a : f32 } : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @scan_yield(%x: tensor<4xf32>) {
  // expected-error @+1 {{must end in an nn.yield of (f32)}}
  %y = nn.scan %x axis 0 { ^bb0(%a: f32, %b: f32): nn.yield } : tensor<4xf32> -> tensor<4xf32>
  return
}

// -----

func.func @group_yields_outside_value(%x: tensor<4xf32>) {
  // expected-error @+1 {{must compute what it yields}}
  %y = nn.fused -> tensor<4xf32> { nn.yield %x : tensor<4xf32> }
  return
}

// -----

func.func @map_count(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{expected 4 indexing maps}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, e)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @map_loops(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{must share their loops}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, e) -> (i, e)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @map_rank(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{must have its tensor's rank}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (i)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @result_map(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{indexed by distinct loops}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (i, i)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @unbounded_loop(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{no operand gives the extent of loop d3}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, 0)>, affine_map<(i, j, d, e) -> (i, e)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @sizes_disagree(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{does not fit a dimension of size 5}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (i, e)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x5xf32>
  return
}

// -----

func.func @value_over_depth(%x: tensor<4x4xf32>) {
  // expected-error @+1 {{a loop it cannot use}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (d, e)>, affine_map<(i, j, d, e) -> (i, e)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xf32>, tensor<4x4xf32>, tensor<4x4xf32> -> tensor<4x4xf32>
  return
}

// -----

func.func @integer_attention(%x: tensor<4x4xi32>) {
  // expected-error @+1 {{expected floating-point elements}}
  %o = nn.attention %x, %x, %x maps [affine_map<(i, j, d, e) -> (i, d)>, affine_map<(i, j, d, e) -> (j, d)>, affine_map<(i, j, d, e) -> (j, e)>, affine_map<(i, j, d, e) -> (i, e)>] { ^bb0(%s: f32): nn.yield %s : f32 } : tensor<4x4xi32>, tensor<4x4xi32>, tensor<4x4xi32> -> tensor<4x4xi32>
  return
}
