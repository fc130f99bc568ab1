// RUN: layline-opt %s --split-input-file --verify-diagnostics

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{it runs on vector, not on tensor}}
  trainium.tensor_reduce <addf> ins(%s[0](128, 64 by 1)) outs(%s[0](128)) on tensor
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{wrong number of results or operands}}
  trainium.tensor_copy ins(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{a number stands where a tile is needed}}
  trainium.tensor_copy ins(1.0 : f32) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{it applies no steps}}
  trainium.tensor_copy <exp> ins(%s[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{unknown step 'cmpf.less'}}
  trainium.tensor_tensor <cmpf.less> ins(%s[0](128, 64 by 1), %s[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{positive sizes}}
  trainium.memset ins(0.0 : f32) outs(%s[0](128, 0 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{at most 4 free axes}}
  trainium.memset ins(0.0 : f32) outs(%s[0](1, 2 by 16, 2 by 8, 2 by 4, 2 by 2, 2 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{at most 128 partitions, not 129}}
  trainium.memset ins(0.0 : f32) outs(%s[0](129))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{a tile of 33 partitions cannot start at this partition}}
  trainium.memset ins(0.0 : f32) outs(%s[0](33 from 32))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{the first axis takes no stride on chip}}
  trainium.memset ins(0.0 : f32) outs(%s[0](8 by 2))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{HBM has no partitions to start from}}
  trainium.dma_copy ins(%h[0](8 by 1 from 32)) outs(%s[0](8))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{a tile of sbuf has at most 65536 elements}}
  trainium.memset ins(0.0 : f32) outs(%s[0](8, 65537 by 0))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %q = memref.alloc() : memref<64xbf16, @psum>
  // expected-error @+1 {{psum holds f32}}
  trainium.tensor_copy ins(%q[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{only DMA reaches HBM}}
  trainium.tensor_copy ins(%h[0](8 by 1)) outs(%s[0](8))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{arguments and constants are read-only}}
  trainium.dma_copy ins(%s[0](8)) outs(%h[0](8 by 1))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{the load queue moves data from hbm to sbuf}}
  trainium.dma_copy ins(%h[0](8 by 1)) outs(%p[0](8))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{the tiles must have the same sizes}}
  trainium.dma_copy ins(%h[0](8 by 1)) outs(%s[0](9))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %i = memref.alloc() : memref<64xi64, @sbuf>
  // expected-error @+1 {{converts only between floating-point types}}
  trainium.tensor_copy ins(%i[0](8)) outs(%s[0](8))
  return
}

// -----

func.func @f() {
  %i = memref.alloc() : memref<64xi64, @sbuf>
  // expected-error @+1 {{DMA transposes elements of 2 or 4 bytes}}
  trainium.dma_transpose ins(%i[0](8, 8 by 1)) outs(%i[8](8, 8 by 1))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{the first axis must be contiguous in HBM}}
  trainium.dma_transpose ins(%h[0](8 by 8, 8 by 1)) outs(%s[0](8, 8 by 1))
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %i = memref.alloc() : memref<64xi64, @sbuf>
  // expected-error @+1 {{each index needs an integer tile, an extent and a stride}}
  trainium.dma_indirect ins(%h[0](8), %i[0](8)) outs(%s[0](8))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{the operands must be in sbuf}}
  trainium.matmul ins(%p[0](128, 64 by 1), %s[0](128, 64 by 1)) outs(%p[0](64, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{the result must be in psum}}
  trainium.matmul ins(%s[0](128, 64 by 1), %s[0](128, 64 by 1)) outs(%s[0](64, 64 by 1))
  return
}

// -----

func.func @f() {
  %i = memref.alloc() : memref<64xi64, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{one floating-point type}}
  trainium.matmul ins(%i[0](128, 64 by 1), %i[0](128, 64 by 1)) outs(%p[0](64, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{the summed axis on the same partitions}}
  trainium.matmul ins(%s[0](64, 64 by 1), %s[0](128, 64 by 1)) outs(%p[0](64, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{stationary [K, M] and moving [K, N] give [M, N]}}
  trainium.matmul ins(%s[0](128, 8 by 1), %s[0](128, 64 by 1)) outs(%p[0](64, 8 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{the result must lie in one bank}}
  trainium.matmul ins(%s[0](128, 64 by 1), %s[0](128, 513 by 1)) outs(%p[0](64, 513 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{at most one number}}
  trainium.matmul ins(%s[0](128, 64 by 1), %s[0](128, 64 by 1)) outs(%p[0](64, 64 by 1)) with(1, 1)
  return
}

// -----

func.func @f() {
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{a sum begins with an overwriting matmul}}
  trainium.memset ins(0.0 : f32) outs(%p[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{expected a number to fill with}}
  trainium.memset ins(%s[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{two sizes, swapped}}
  trainium.transpose ins(%s[0](128, 64 by 1)) outs(%p[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{transposes at most 32 x 32}}
  trainium.transpose ins(%s[0](64, 8 by 1)) outs(%s[8](8, 64 by 1)) on vector
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{one operand fewer than its arity}}
  trainium.activation <mulf, exp> ins(%s[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{cannot apply these steps to such operands}}
  trainium.tensor_scalar <addf> ins(%s[0](128, 64 by 1), %s[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{the same number of partitions}}
  trainium.tensor_scalar <addf> ins(%s[0](128, 64 by 1), %s[0](64)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{at most one operand may be in psum}}
  trainium.tensor_tensor <addf> ins(%p[0](128, 64 by 1), %p[0](128, 64 by 1)) outs(%s[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{the sums have one element on each partition}}
  trainium.activation_reduce <exp> ins(%s[0](128, 64 by 1)) outs(%s[0](128, 64 by 1), %p[0](128, 64 by 1))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{expected one associative step}}
  trainium.tensor_reduce <subf> ins(%s[0](128, 64 by 1)) outs(%s[0](128))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{only free axes are reduced}}
  trainium.tensor_reduce <addf> ins(%s[0](128, 64 by 1)) outs(%s[0](1, 64 by 1))
  return
}

// -----

func.func @f() {
  %i = memref.alloc() : memref<64xi64, @sbuf>
  // expected-error @+1 {{a start, and a step for each axis}}
  trainium.iota outs(%i[0](128, 64 by 1)) with(0, 1)
  return
}

// -----

func.func @f() {
  %p = memref.alloc() : memref<512xf32, @psum>
  // expected-error @+1 {{the condition must be in sbuf}}
  trainium.check ins(%p[0](1)) "never"
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{cannot be negative}}
  trainium.memset ins(0.0 : f32) outs(%s[0](128, 64 by 1)) wait(0 lag -1)
  return
}

// -----

func.func @f(%n: index) {
  // expected-error @+1 {{a tile needs a memref}}
  trainium.memset ins(0.0 : f32) outs(%n[0](128, 64 by 1))
  return
}

// -----

func.func @f(%n: index) {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{only the values of trainium.for}}
  trainium.memset ins(0.0 : f32) outs(%s[%n](8))
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{a positive step}}
  trainium.for %a, %b = 8 by 0 {
  }
  return
}

// -----

func.func @f(%h: memref<64xf32>) {
  // expected-error @+1 {{expected results of memory.buffer}}
  %t = trainium.next_tile %h : memref<64xf32>
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{this value is not defined here}}
  trainium.memset ins(0.0 : f32) outs(%later[0](128))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{is too large}}
  trainium.memset ins(0.0 : f32) outs(%s[1125899906842624](128))
  return
}

// -----

func.func @f() {
  %s = memref.alloc() : memref<1024xf32, @sbuf>
  // expected-error @+1 {{expected a tile, or a number with its type}}
  trainium.memset ins("zero") outs(%s[0](128))
  return
}

// -----

func.func @f(%s: memref<8xf32, @cache>) {
  // expected-error @+1 {{the core has no memory for a}}
  trainium.memset ins(0.0 : f32) outs(%s[0](128))
  return
}

// -----

func.func @f(%s: memref<?xf32, @sbuf>) {
  // expected-error @+1 {{buffers have static sizes}}
  trainium.memset ins(0.0 : f32) outs(%s[0](128))
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{there is no operand 0}}
  "trainium.memset"() <{clauses = #trainium.clauses<ins(0.0 : f32) outs(v0[0](128))>}> : () -> ()
  return
}

// -----

func.func @f() {
  // expected-error @+1 {{the body takes the tile's number and size}}
  "trainium.for"() <{extent = #trainium.clauses<with(300)>, step = 128}> ({
  ^bb0(%i: index):
  }) : () -> ()
  return
}
