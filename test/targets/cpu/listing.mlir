// RUN: not layline-opt %s --split-input-file -t llvm 2>%t | filecheck %s --check-prefix LLVM
// RUN: not layline-opt %s --split-input-file -t asm 2>%t | filecheck %s --check-prefix ASM
// RUN: filecheck %s --check-prefix ERROR < %t
// RUN: layline-opt %s --split-input-file -p 'layline-to-cpu{machine=avx512}' -t asm | filecheck %s --check-prefix KERNEL

module attributes {cpu.machine = "avx2"} {
  func.func @square(%x: f32) -> f32 {
    %y = arith.mulf %x, %x : f32
    func.return %y : f32
  }
}

// LLVM: target triple = "x86_64-unknown-linux-gnu"
// LLVM: define i32 @layline.square(ptr
// LLVM: fmul contract float

// ASM: layline.square:
// ASM: vmulss

// -----

// ERROR: error: @on_tensors is not lowered for the cpu target: run layline-bufferize first
func.func @on_tensors(%x: tensor<4xf32>) -> tensor<4xf32> {
  func.return %x : tensor<4xf32>
}

// -----

// KERNEL: vaddps {{.*}}zmm
// KERNEL: layline.double:
func.func @double(%x: tensor<64xf32>) -> tensor<64xf32> {
  %y = arith.addf %x, %x : tensor<64xf32>
  func.return %y : tensor<64xf32>
}

// -----

// ERROR: error: @negate is not lowered for the cpu target: run layline-cpu-schedule first
func.func private @negate(%x: tensor<4xf32>) -> tensor<4xf32> attributes {memory.kernel} {
  %empty = tensor.empty() : tensor<4xf32>
  %y = linalg.generic {
      indexing_maps = [affine_map<(i) -> (i)>, affine_map<(i) -> (i)>], iterator_types = ["parallel"]
    } ins(%x : tensor<4xf32>) outs(%empty : tensor<4xf32>) {
  ^bb0(%in: f32, %out: f32):
    %negated = arith.negf %in : f32
    linalg.yield %negated : f32
  } -> tensor<4xf32>
  func.return %y : tensor<4xf32>
}

func.func @unscheduled(%x: memref<4xf32>) -> memref<4xf32> {
  %y = memref.alloc() : memref<4xf32>
  memory.launch @negate(%x : memref<4xf32>) outs(%y : memref<4xf32>)
  func.return %y : memref<4xf32>
}
