// RUN: layline-opt %s -p layline-plan-memory | filecheck %s
// RUN: layline-opt %s -p layline-plan-memory --remarks 2>&1 >/dev/null | filecheck %s --check-prefix REMARK

// Both are as large, but %hot is used in a loop. A view follows its buffer.
// CHECK:     %hot = memory.buffer %{{.*}}[0] : memref<64xi8, @sram> to memref<16xf32, @sram>
// CHECK:     %cold = memory.buffer %{{.*}}[0] {memory.spilled_from = @sram} : memref<64xi8, @dram> to memref<16xf32, @dram>
// CHECK:     memory.view %cold : memref<16xf32, @dram> to memref<4x4xf32, @dram>
// REMARK: remark: %cold is spilled from @sram to @dram: its 64 bytes are the cheapest to move
memory.space @dram
memory.space @sram capacity 64 spill @dram
!t = memref<16xf32, @sram>
func.func @main(%x: memref<16xf32>, %y: memref<4x4xf32>, %n: index) {
  %hot = memref.alloc() : !t
  %cold = memref.alloc() : !t
  "memref.copy"(%x, %cold) : (memref<16xf32>, !t) -> ()
  scf.for %i = %n to %n step %n {
    "memref.copy"(%x, %hot) : (memref<16xf32>, !t) -> ()
  }
  %view = memory.view %cold : !t to memref<4x4xf32, @sram>
  "memref.copy"(%view, %y) : (memref<4x4xf32, @sram>, memref<4x4xf32>) -> ()
  func.return
}
