// RUN: layline-opt %s --split-input-file --verify-diagnostics -p layline-pim-commands

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{must hold one op, and yield its result}}
  %r = pim.launch -> tensor<2xf16> {
    pim.yield %y : tensor<2xf16>
  } program {
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{the op must have one result, of type tensor<3xf16>}}
  %r = pim.launch -> tensor<3xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{a program may hold only pim.group ops}}
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    %z = arith.constant 0 : i32
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{a channel may be in only one group}}
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    pim.group channels [0, 0] {
      pim.clear matrix 0 outputs 1 accumulator 0
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{must come from one dialect}}
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    pim.group channels [0, 1] {
      pim.clear matrix 0 outputs 1 accumulator 0
      attacc.barrier
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
  // expected-error @+1 {{a group needs channels}}
    pim.group channels [-1] {
      pim.clear matrix 0 outputs 1 accumulator 0
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
  // expected-error @+1 {{a group may hold only steps}}
    pim.group channels [0] {
      %z = arith.constant 0 : i32
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    pim.group channels [0] {
        // expected-error @+1 {{cannot be negative}}
      pim.store address -1 bursts 1
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{whole sets of 2 of 2 channels}}
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    pim.group channels [0] {
      pim.clear matrix 0 outputs 1 accumulator 0
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{a machine of kind attacc has no aim.wr_bias}}
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    pim.group channels [0, 1] {
      aim.wr_bias matrix 0 outputs 1 accumulator 0
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  // expected-error @+1 {{'address 7' of pim.mac is out of range}}
  %r = pim.launch -> tensor<2xf16> {
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
    pim.group channels [0, 1] {
      pim.mac matrix 0 address 7 outputs 1 steps 1 buffer 0 accumulator 0
    }
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d1, d0), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  %r = pim.launch -> tensor<2xf16> {
  // expected-error @+1 {{no schedule on attacc has these layouts}}
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
  }
  return
}
}

// -----

!w = tensor<2x16xf16>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  %r = pim.launch -> tensor<2xf16> {
  // expected-error @+1 {{must be in the space 'pim'}}
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.addf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
  }
  return
}
}

// -----

!w = tensor<2x16xf16, #layout.tiled<(d0 mod 2 on channel, d1 floordiv 16, d0 floordiv 2, d1 mod 16), space = "pim">>
builtin.module attributes {pim.machine = "attacc"} {
func.func @main(%w: !w, %y: tensor<2xf16>) attributes {layout.assigned = "pim"} {
  %r = pim.launch -> tensor<2xf16> {
  // expected-error @+1 {{the cores of attacc cannot run this linalg.generic}}
    %s = linalg.generic {indexing_maps = [affine_map<(n, k) -> (n, k)>, affine_map<(n, k) -> (n)>], iterator_types = ["parallel", "reduction"]} ins(%w : !w) outs(%y : tensor<2xf16>) {
    ^bb0(%a: f16, %b: f16):
      %c = arith.mulf %a, %b : f16
      linalg.yield %c : f16
    } -> tensor<2xf16>
    pim.yield %s : tensor<2xf16>
  } program {
  }
  return
}
}

// -----

builtin.module attributes {pim.machine = "attacc"} {
// expected-error @+1 {{needs the layouts of layline-assign-layouts}}
func.func @main() {
  return
}
}
