// RUN: layline-opt %s -p layline-plan-memory --split-input-file --allow-unregistered-dialect | filecheck %s
// RUN: xdsl-opt %s -p layline-plan-memory,layline-plan-memory --split-input-file --allow-unregistered-dialect | filecheck %s

// %a and %c are never alive together. The result leaves the function, so it stays an allocation.
// CHECK-LABEL: @chain
// CHECK-NEXT:  %arena = memory.arena alignment 64 : memref<128xi8>
// CHECK-NEXT:  %a = memory.buffer %arena[[[SHARED:[0-9]+]]]
// CHECK-NEXT:  %b = memory.buffer
// CHECK-NEXT:  %c = memory.buffer %arena[[[SHARED]]]
// CHECK-NEXT:  %result = memref.alloc
// CHECK-NOT:   memref.dealloc
!t = memref<16xf32>
func.func @chain(%x: !t) -> !t {
  %a = memref.alloc() : !t
  %b = memref.alloc() : !t
  %c = memref.alloc() : !t
  %result = memref.alloc() : !t
  "memref.copy"(%x, %a) : (!t, !t) -> ()
  "memref.copy"(%a, %b) : (!t, !t) -> ()
  "memref.copy"(%b, %c) : (!t, !t) -> ()
  "memref.copy"(%c, %result) : (!t, !t) -> ()
  memref.dealloc %a : !t
  func.return %result : !t
}

// -----

// The next iteration reads %a again, through a view, so %b cannot take its place.
// CHECK-LABEL: @loop
// CHECK-NEXT:  memory.arena alignment 64 : memref<128xi8>
// CHECK:       scf.for
// CHECK:         %b = memory.buffer
!t = memref<16xf32>
func.func @loop(%x: !t, %n: index) {
  %a = memref.alloc() : !t
  %view = "memref.cast"(%a) : (!t) -> memref<?xf32>
  "memref.copy"(%x, %a) : (!t, !t) -> ()
  scf.for %i = %n to %n step %n {
    %element = memref.load %view[%i] : memref<?xf32>
    %b = memref.alloc() : !t
    memref.store %element, %b[%i] : !t
  }
  func.return
}

// -----

// Each iteration's buffer outlives the next one's allocation, so one place cannot hold both.
// CHECK-LABEL: @carried
// CHECK-NOT:   memory.
// CHECK:       memref.dealloc
!t = memref<16xf32>
func.func @carried(%n: index) {
  %first = memref.alloc() : !t
  %last = scf.for %i = %n to %n step %n iter_args(%old = %first) -> (!t) {
    %new = memref.alloc() : !t
    "memref.copy"(%old, %new) : (!t, !t) -> ()
    memref.dealloc %old : !t
    scf.yield %new : !t
  }
  func.return
}

// -----

// An unknown op may hold on to a buffer until it is deallocated, or for ever.
// CHECK-LABEL: @unknown
// CHECK-NEXT:  %kept = memref.alloc
// CHECK-NEXT:  memory.arena alignment 64 : memref<128xi8>
// CHECK-NEXT:  %lent = memory.buffer
// CHECK-NEXT:  %other = memory.buffer
// CHECK-NEXT:  "other.start"(%kept, %lent)
!t = memref<16xf32>
func.func @unknown(%x: !t) {
  %kept = memref.alloc() : !t
  %lent = memref.alloc() : !t
  %other = memref.alloc() : !t
  "other.start"(%kept, %lent) : (!t, !t) -> ()
  "memref.copy"(%x, %other) : (!t, !t) -> ()
  memref.dealloc %lent : !t
  func.return
}

// -----

// CHECK-LABEL: @parallel
// CHECK-NOT:   memory.
func.func @parallel(%n: index) {
  "scf.parallel"(%n, %n, %n) <{operandSegmentSizes = array<i32: 1, 1, 1, 0>}> ({
  ^bb0(%i: index):
    %private = memref.alloc() : memref<4xindex>
    memref.store %i, %private[%i] : memref<4xindex>
    scf.reduce
  }) : (index, index, index) -> ()
  func.return
}

// -----

// The second size is read from the first buffer, so it needs an arena of its own.
// CHECK-LABEL: @midway
// CHECK:       %[[FIRST:.*]] = memory.arena(%{{.*}})
// CHECK-NEXT:  %a = memory.buffer %[[FIRST]][0] sizes(%n)
// CHECK:       memref.load
// CHECK:       %[[SECOND:.*]] = memory.arena(%{{.*}})
// CHECK-NEXT:  %b = memory.buffer %[[SECOND]][0] sizes(%size)
func.func @midway(%n: index, %i: index) {
  %a = memref.alloc(%n) : memref<?xindex>
  memref.store %n, %a[%i] : memref<?xindex>
  %size = memref.load %a[%i] : memref<?xindex>
  %b = memref.alloc(%size) : memref<?xindex>
  memref.store %n, %b[%i] : memref<?xindex>
  func.return
}

// -----

// CHECK-LABEL: @requests
// CHECK-NEXT:  memory.arena alignment 16 : memref<256xi8, @sram>
// CHECK-NEXT:  %pinned = memory.buffer %arena[192]
// CHECK-NEXT:  %banked = memory.buffer %arena[128]
// CHECK-NEXT:  %free = memory.buffer %arena[16]
memory.space @sram capacity 256 alignment 16 banks 2 reserved [0, 16)
!t = memref<16xf32, @sram>
func.func @requests(%x: memref<16xf32>) {
  %pinned = memref.alloc() {memory.offset = 192, memory.apart = "dma"} : !t
  %banked = memref.alloc() {memory.bank = 1, memory.apart = "dma"} : !t
  %free = memref.alloc() : !t
  "memref.copy"(%x, %pinned) : (memref<16xf32>, !t) -> ()
  "memref.copy"(%x, %banked) : (memref<16xf32>, !t) -> ()
  "memref.copy"(%banked, %free) : (!t, !t) -> ()
  func.return
}

// -----

// A buffer that is alive across a call keeps clear of the callee's.
// CHECK-LABEL: @caller
// CHECK:       %held = memory.buffer %arena[64]
// CHECK-LABEL: @callee
// CHECK:       %scratch = memory.buffer %arena[0]
memory.space @sram capacity 128
!t = memref<16xf32, @sram>
func.func @caller() {
  %held = memref.alloc() : !t
  func.call @callee(%held) : (!t) -> ()
  func.return
}
func.func private @callee(%x: !t) {
  %scratch = memref.alloc() : !t
  "memref.copy"(%x, %scratch) : (!t, !t) -> ()
  func.return
}

// -----

// Control may return to ^again, so %a stays alive while %b is.
// CHECK-LABEL: @blocks
// CHECK-NEXT:  memory.arena alignment 64 : memref<128xi8>
!t = memref<16xf32>
func.func @blocks(%x: !t, %more: i1) {
  %a = memref.alloc() : !t
  "memref.copy"(%x, %a) : (!t, !t) -> ()
  cf.br ^again
^again:
  "memref.copy"(%a, %x) : (!t, !t) -> ()
  %b = memref.alloc() : !t
  "memref.copy"(%x, %b) : (!t, !t) -> ()
  cf.cond_br %more, ^again, ^done
^done:
  func.return
}

// -----

// One deallocation may free an argument or %a, and a callee frees %b. Both stay allocations.
// CHECK-LABEL: @freed_elsewhere
// CHECK-NOT:   memory.
!t = memref<16xf32>
func.func @freed_elsewhere(%x: !t, %flag: i1) {
  %a = memref.alloc() : !t
  %either = arith.select %flag, %a, %x : !t
  memref.dealloc %either : !t
  %b = memref.alloc() : !t
  func.call @free(%b) : (!t) -> ()
  func.return
}
func.func private @free(%x: !t) {
  memref.dealloc %x : !t
  func.return
}

// -----

// The size of an allocation is known as early as its operand, so one arena is enough.
// CHECK-LABEL: @size_of_an_allocation
// CHECK:       memory.arena
// CHECK-NOT:   memory.arena
// CHECK:       %b = memory.buffer %arena[{{.*}}] sizes(%n)
!t = memref<?xf32>
func.func @size_of_an_allocation(%n: index) {
  %c0 = arith.constant 0 : index
  %a = memref.alloc(%n) : !t
  %size = "memref.dim"(%a, %c0) : (!t, index) -> index
  %b = memref.alloc(%size) : !t
  "memref.copy"(%a, %b) : (!t, !t) -> ()
  func.return
}

// -----

// Outside any function, in a space that other pipelines name by a number.
// CHECK: memory.arena alignment 8 : memref<8xi8, @"1">
// CHECK: memory.buffer %arena[0] : memref<8xi8, @"1"> to memref<index, 1 : i32>
memory.space @"1" alignment 8
%a = memref.alloc() : memref<index, 1 : i32>
%size = memref.load %a[] : memref<index, 1 : i32>
memref.store %size, %a[] : memref<index, 1 : i32>
