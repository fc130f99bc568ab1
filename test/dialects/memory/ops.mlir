// RUN: %roundtrip
// RUN: xdsl-opt %s -p cse,dce,canonicalize | filecheck %s

// CHECK: memory.space @dram
// CHECK: memory.space @sram capacity 4096 alignment 16 banks 4 reserved [0, 64), [128, 256) spill @dram
memory.space @dram
memory.space @sram banks 4 capacity 4096 alignment 16 reserved [0, 64), [128, 256) spill @dram

func.func private @first(%x: tensor<?x2xf32>, %w: tensor<2xf32>, %s: f32) -> tensor<?x2xf32> {
  func.return %x : tensor<?x2xf32>
}

// CHECK-LABEL: @dynamic
// CHECK-NEXT: %w = memory.constant dense<[1.000000e+00, 2.000000e+00]> : tensor<2xf32> to memref<2xf32>
// CHECK-NEXT: %arena = memory.arena(%bytes) alignment 64 : memref<?xi8>
// CHECK-NEXT: %b = memory.buffer %arena[%at] sizes(%n) : memref<?xi8> to memref<?x2xf32>
// CHECK-NEXT: %v = memory.view %x sizes(%n) : memref<?xf32> to memref<?x2xf32>
// CHECK-NEXT: memory.launch @first(%v, %w, %s : memref<?x2xf32>, memref<2xf32>, f32) outs(%b : memref<?x2xf32>) sizes(%n, %n)
func.func @dynamic(%x: memref<?xf32>, %n: index, %at: index, %bytes: index, %s: f32) {
  %w = memory.constant dense<[1.0, 2.0]> : tensor<2xf32> to memref<2xf32>
  %arena = memory.arena(%bytes) alignment 64 : memref<?xi8>
  %b = memory.buffer %arena[%at] sizes(%n) : memref<?xi8> to memref<?x2xf32>
  %v = memory.view %x sizes(%n) : memref<?xf32> to memref<?x2xf32>
  memory.launch @first(%v, %w, %s : memref<?x2xf32>, memref<2xf32>, f32)
      outs(%b : memref<?x2xf32>) sizes(%n, %n)
  func.return
}

// Equal buffers stay two buffers: one that stood for both would be alive across %c.
// CHECK-LABEL: @reuse
// CHECK-NEXT: %arena = memory.arena alignment 16 : memref<512xi8, @sram>
// CHECK-NEXT: %a = memory.buffer %arena[256] : memref<512xi8, @sram> to memref<4xf32, @sram>
// CHECK-NEXT: %b = memory.buffer %arena[256] : memref<512xi8, @sram> to memref<4xf32, @sram>
// CHECK-NEXT: %c = memory.buffer %arena[256] {memory.bank = 0 : i64} : memref<512xi8, @sram> to memref<4xf32, @sram>
func.func @reuse(%x: memref<4xf32>) {
  %arena = memory.arena alignment 16 : memref<512xi8, @sram>
  %a = memory.buffer %arena[256] : memref<512xi8, @sram> to memref<4xf32, @sram>
  %b = memory.buffer %arena[256] : memref<512xi8, @sram> to memref<4xf32, @sram>
  %c = memory.buffer %arena[256] {memory.bank = 0} : memref<512xi8, @sram> to memref<4xf32, @sram>
  "memref.copy"(%x, %a) : (memref<4xf32>, memref<4xf32, @sram>) -> ()
  "memref.copy"(%x, %c) : (memref<4xf32>, memref<4xf32, @sram>) -> ()
  "memref.copy"(%x, %b) : (memref<4xf32>, memref<4xf32, @sram>) -> ()
  func.return
}
