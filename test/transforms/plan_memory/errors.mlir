// RUN: layline-opt %s -p layline-plan-memory --split-input-file --verify-diagnostics

memory.space @sram capacity 100
!t = memref<16xf32, @sram>
func.func @too_large() {
  %a = memref.alloc() : !t
  %b = memref.alloc() : !t
  // expected-error-re @+1 {{do not fit in @sram at 'memref.copy': {{.*}} %a (64 bytes), %b (64 bytes)}}
  "memref.copy"(%a, %b) : (!t, !t) -> ()
  func.return
}

// -----

memory.space @dram
memory.space @sram capacity 100 spill @dram
!t = memref<16xf32, @sram>
func.func @pinned_buffers_do_not_spill() {
  %a = memref.alloc() {memory.bank = 0} : !t
  %b = memref.alloc() {memory.bank = 0} : !t
  // expected-error @+1 {{do not fit in @sram}}
  "memref.copy"(%a, %b) : (!t, !t) -> ()
  func.return
}

// -----

!t = memref<16xf32, @sram>
func.func @misaligned() {
  // expected-error @+1 {{offset 8 is not aligned to 64 bytes}}
  %a = memref.alloc() {memory.offset = 8} : !t
  func.return
}

// -----

!t = memref<16xf32, @sram>
func.func @negative() {
  // expected-error @+1 {{'memory.offset' must be an integer that is not negative}}
  %a = memref.alloc() {memory.offset = -64} : !t
  func.return
}

// -----

!t = memref<16xf32, @sram>
func.func @no_such_bank() {
  // expected-error @+1 {{@sram has no bank 1}}
  %a = memref.alloc() {memory.bank = 1} : !t
  func.return
}

// -----

func.func @dynamic_pin(%n: index) {
  // expected-error @+1 {{%a needs a static size to be pinned}}
  %a = memref.alloc(%n) {memory.offset = 0} : memref<?xf32>
  func.return
}

// -----

memory.space @sram capacity 128 banks 2
func.func @dynamic_in_banks(%n: index) {
  // expected-error @+1 {{needs a static size to lie within a bank}}
  %a = memref.alloc(%n) : memref<?xf32, @sram>
  func.return
}

// -----

!t = memref<16xf32, @sram>
func.func @pinned_result() -> !t {
  // expected-error @+1 {{%a cannot be placed as it asks: it is returned}}
  %a = memref.alloc() {memory.offset = 0} : !t
  func.return %a : !t
}

// -----

// expected-error @+1 {{@tensors works on tensors; run layline-bufferize first}}
func.func @tensors(%x: tensor<4xf32>) -> tensor<4xf32> {
  func.return %x : tensor<4xf32>
}
