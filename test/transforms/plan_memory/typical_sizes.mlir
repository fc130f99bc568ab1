// RUN: layline-opt %s -p 'layline-plan-memory{shapes="arg0=4"}' | filecheck %s --check-prefix SMALL
// RUN: layline-opt %s -p 'layline-plan-memory{shapes="arg0=4000"}' | filecheck %s --check-prefix LARGE

// The larger buffer goes lowest. Its size is computed in a branch, beside integers that NumPy lacks.
func.func @ordered_by_hint(%x: memref<?xf32>, %taken: i1, %wide: i128, %flags: i32) {
  %c0 = arith.constant 0 : index
  %sum = arith.addi %wide, %wide : i128
  %low, %carry = arith.addui_extended %flags, %flags : i32, i1
  scf.if %taken {
    %n = memref.dim %x, %c0 : memref<?xf32>
    %twice = arith.addi %n, %n : index
    %dynamic = memref.alloc(%twice) : memref<?xf32>
    %static = memref.alloc() : memref<500xf32>
    %value = memref.load %static[%c0] : memref<500xf32>
    memref.store %value, %dynamic[%c0] : memref<?xf32>
    memref.store %value, %static[%c0] : memref<500xf32>
  }
  return
}

// SMALL: %static = memory.buffer %arena[0]
// LARGE: %dynamic = memory.buffer %arena[0]
