// RUN: layline-opt %s --split-input-file --verify-diagnostics

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{expected a list of integers}}
  %t, %s = ragged.offsets %x : tensor<?x4xf32> -> tensor<?xi64>
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{at least one list}}
  %t, %s = "ragged.offsets"() : () -> (tensor<?xi64>, index)
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{one multiple for each}}
  %t, %s = ragged.offsets %len multiples [1, 2] : tensor<?xi64> -> tensor<?xi64>
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{a multiple must be from 1}}
  %t, %s = ragged.offsets %len multiples [0] : tensor<?xi64> -> tensor<?xi64>
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{must be a tensor<?xi64>}}
  %t, %s = ragged.offsets %len : tensor<?xi64> -> tensor<?xi32>
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{the number of the slice}}
  %y = ragged.map %n -> tensor<4xf32> {
  ^bb0(%b: i32):
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{expected 1 sizes}}
  %y = ragged.map %n -> tensor<?xf32> {
  ^bb0(%b: index):
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{cannot be inside another}}
  %y = ragged.map %n -> tensor<4xf32> {
  ^bb0(%b: index):
    %z = ragged.map %n -> tensor<4xf32> {
    ^bb0(%c: index):
    }
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{expects parent op}}
  %m = ragged.lookup %len[%n] : tensor<?xi64>
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{expected a list of integers}}
    %m = ragged.lookup %x[%b] : tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{a size for each dynamic}}
    %s = ragged.slice %x[%b] : tensor<?x4xf32> to tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    %e = tensor.empty(%n) : tensor<?x4xf32>
    // expected-error @+1 {{must come from outside}}
    %s = ragged.slice %e[%b] : tensor<?x4xf32> to tensor<4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{one element type}}
    %s = ragged.slice %x[%b] : tensor<?x4xf32> to tensor<4xf64>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{cannot hold slices of}}
    %s = ragged.slice %x[%b] : tensor<?x4xf32> to tensor<f32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{must match the storage's}}
    %s = ragged.slice %x[%b] : tensor<?x4xf32> to tensor<3xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{expected room for each}}
    %s = ragged.slice %x[%b] room(%n) : tensor<?x4xf32> to tensor<4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{expected a corner for each}}
    %s = ragged.slice %x[%b] corner(%n) : tensor<?x4xf32> to tensor<4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{the 1 fused dimensions}}
    ragged.store %x into 0[%b] as <(d1, d0)> : tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{only order and block}}
    ragged.store %x into 0[%b] as <(d0 on bank)> : tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{cannot be stored in blocks}}
    ragged.store %x into 0[%b] corner(%b) as <(d0 floordiv 2, d0 mod 2)> : tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{must be a whole dimension}}
    ragged.store %x into 0[%b] as <(d0 floordiv 2 ragged 4, d0 mod 2)> : tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{has a result 1}}
    ragged.store %x into 1[%b] : tensor<?x4xf32>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{split must be from 1}}
    %m = ragged.lookup %len[%b] {ragged.schedule = #ragged.schedule<split = 0>} : tensor<?xi64>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  %y = ragged.map %n sizes(%n) -> tensor<?x4xf32> {
  ^bb0(%b: index):
    // expected-error @+1 {{expected one of pad_loops}}
    %m = ragged.lookup %len[%b] {ragged.schedule = #ragged.schedule<tile = 2>} : tensor<?xi64>
  }
  return
}

// -----

func.func @f(%len: tensor<?xi64>, %x: tensor<?x4xf32>, %n: index) {
  // expected-error @+1 {{can have a ragged layout}}
  %y = layout.pin %x as #layout.tiled<(d0 ragged 4, d1)> : tensor<?x4xf32>
  return
}
