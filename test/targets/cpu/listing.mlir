// RUN: not layline-opt %s --split-input-file -t llvm 2>%t | filecheck %s --check-prefix LLVM
// RUN: not layline-opt %s --split-input-file -t asm 2>%t | filecheck %s --check-prefix ASM
// RUN: filecheck %s --check-prefix ERROR < %t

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

// ERROR: error: @copy is not lowered for the cpu target: run layline-cpu-schedule first
func.func private @copy(%x: tensor<4xf32>) -> tensor<4xf32> attributes {memory.kernel} {
  func.return %x : tensor<4xf32>
}

func.func @unscheduled(%x: memref<4xf32>) -> memref<4xf32> {
  %y = memref.alloc() : memref<4xf32>
  memory.launch @copy(%x : memref<4xf32>) outs(%y : memref<4xf32>)
  func.return %y : memref<4xf32>
}
