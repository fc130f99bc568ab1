// RUN: layline-opt %s --split-input-file --verify-diagnostics

// expected-error @+1 {{capacity -1 is negative}}
memory.space @sram capacity -1

// -----

// expected-error @+1 {{alignment 24 is not a power of two}}
memory.space @sram alignment 24

// -----

// expected-error @+1 {{at least one bank}}
memory.space @sram banks 0

// -----

// expected-error @+1 {{3 banks need a capacity that they divide equally}}
memory.space @sram capacity 64 banks 3

// -----

// expected-error @+1 {{reserved range [32, 128) is not within the space}}
memory.space @sram capacity 64 reserved [32, 128)

// -----

// expected-error @+1 {{each reserved range needs a start and an end}}
"memory.space"() <{sym_name = "sram", reserved = array<i64: 1>}> : () -> ()

// -----

// expected-error @+1 {{'banks' is given twice}}
memory.space @sram banks 1 banks 1

// -----

// expected-error @+1 {{spill space @dram is not declared}}
memory.space @sram spill @dram

// -----

// expected-error @+1 {{spilling leads back to @sram}}
memory.space @sram spill @dram
memory.space @dram spill @sram

// -----

func.func @arena_of_two_dimensions() {
  // expected-error @+1 {{an arena has one dimension}}
  %arena = memory.arena alignment 64 : memref<4x4xi8>
  func.return
}

// -----

func.func @arena_without_size() {
  // expected-error @+1 {{needs 1 sizes, but has 0}}
  %arena = memory.arena alignment 64 : memref<?xi8>
  func.return
}

// -----

memory.space @sram capacity 128
func.func @over_capacity() {
  // expected-error @+1 {{an arena of 256 bytes exceeds the capacity of @sram, 128}}
  %arena = memory.arena alignment 64 : memref<256xi8, @sram>
  func.return
}

// -----

func.func @overlap(%f: f32, %i: index) {
  // expected-error @+1 {{%a at [0, 128) and %b at [64, 128) overlap, and both are alive at 'memref.store'}}
  %arena = memory.arena alignment 64 : memref<256xi8>
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<32xf32>
  %b = memory.buffer %arena[64] : memref<256xi8> to memref<16xf32>
  memref.store %f, %a[%i] : memref<32xf32>
  memref.store %f, %b[%i] : memref<16xf32>
  %read = memref.load %a[%i] : memref<32xf32>
  func.return
}

// -----

func.func @overlap_in_the_next_iteration(%x: memref<16xf32>, %n: index) {
  // expected-error @+1 {{overlap, and both are alive}}
  %arena = memory.arena alignment 64 : memref<256xi8>
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<16xf32>
  %view = memory.view %a : memref<16xf32> to memref<16xf32>
  scf.for %i = %n to %n step %n {
    "memref.copy"(%view, %x) : (memref<16xf32>, memref<16xf32>) -> ()
    %b = memory.buffer %arena[0] : memref<256xi8> to memref<16xf32>
    "memref.copy"(%x, %b) : (memref<16xf32>, memref<16xf32>) -> ()
  }
  func.return
}

// -----

func.func private @identity(%x: memref<16xf32>) -> memref<16xf32> {
  func.return %x : memref<16xf32>
}
func.func @overlap_through_a_call() {
  // expected-error @+1 {{overlap, and both are alive}}
  %arena = memory.arena alignment 64 : memref<256xi8>
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<16xf32>
  %b = memory.buffer %arena[0] : memref<256xi8> to memref<16xf32>
  %same = func.call @identity(%a) : (memref<16xf32>) -> memref<16xf32>
  "memref.copy"(%b, %same) : (memref<16xf32>, memref<16xf32>) -> ()
  func.return
}

// -----

func.func @not_apart() {
  // expected-error @+1 {{overlap, but "dma" keeps them apart}}
  %arena = memory.arena alignment 64 : memref<256xi8>
  %a = memory.buffer %arena[0] {memory.apart = "dma"} : memref<256xi8> to memref<16xf32>
  %b = memory.buffer %arena[0] {memory.apart = ["dma"]} : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

func.func @not_an_arena(%arena: memref<256xi8>) {
  // expected-error @+1 {{must be the result of memory.arena}}
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

func.func @no_offset() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{exactly one offset}}
  %a = "memory.buffer"(%arena) <{operandSegmentSizes = array<i32: 1, 0, 0>}> : (memref<256xi8>) -> memref<4xf32>
  func.return
}

// -----

func.func @strided() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{must be contiguous}}
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<4xf32, strided<[2]>>
  func.return
}

// -----

func.func @unsized_elements() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{the size of memref<f32> is not known}}
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<4xmemref<f32>>
  func.return
}

// -----

func.func @other_space() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{is not in its arena's space, @default}}
  %a = memory.buffer %arena[0] : memref<256xi8> to memref<4xf32, @sram>
  func.return
}

// -----

func.func @misaligned() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{offset 32 is not aligned to 64 bytes}}
  %a = memory.buffer %arena[32] : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

func.func @misaligned_arena() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{needs an arena aligned to 128 bytes}}
  %a = memory.buffer %arena[0] {alignment = 128} : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

func.func @outside() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{bytes [256, 320) lie outside the arena}}
  %a = memory.buffer %arena[256] : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

func.func @moved() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{offset 0 is not the pinned one, 64}}
  %a = memory.buffer %arena[0] {memory.offset = 64} : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

func.func @bad_tag() {
  %arena = memory.arena alignment 64 : memref<256xi8>
  // expected-error @+1 {{'memory.apart' must be a string or a list of strings}}
  %a = memory.buffer %arena[0] {memory.apart = 1} : memref<256xi8> to memref<16xf32>
  func.return
}

// -----

memory.space @sram capacity 256 banks 2 reserved [192, 200)
func.func @reserved() {
  %arena = memory.arena alignment 64 : memref<256xi8, @sram>
  // expected-error @+1 {{touch the reserved [192, 200)}}
  %a = memory.buffer %arena[192] : memref<256xi8, @sram> to memref<16xf32, @sram>
  func.return
}

// -----

memory.space @sram capacity 256 banks 2 reserved [192, 200)
func.func @no_such_bank() {
  %arena = memory.arena alignment 64 : memref<256xi8, @sram>
  // expected-error @+1 {{@sram has no bank 2}}
  %a = memory.buffer %arena[0] {memory.bank = 2} : memref<256xi8, @sram> to memref<16xf32, @sram>
  func.return
}

// -----

memory.space @sram capacity 256 banks 2 reserved [192, 200)
func.func @wrong_bank() {
  %arena = memory.arena alignment 64 : memref<256xi8, @sram>
  // expected-error @+1 {{offset 0 is in bank 0, not bank 1}}
  %a = memory.buffer %arena[0] {memory.bank = 1} : memref<256xi8, @sram> to memref<16xf32, @sram>
  func.return
}

// -----

memory.space @sram capacity 256 banks 2 reserved [192, 200)
func.func @two_banks() {
  %arena = memory.arena alignment 64 : memref<256xi8, @sram>
  // expected-error @+1 {{straddle banks 0 and 1}}
  %a = memory.buffer %arena[64] : memref<256xi8, @sram> to memref<32xf32, @sram>
  func.return
}

// -----

func.func @constant_shape() {
  // expected-error @+1 {{the layout's physical shape, [2]}}
  %w = memory.constant dense<1.0> : tensor<2xf32> to memref<1x2xf32>
  func.return
}

// -----

func.func @constant_vector() {
  // expected-error @+1 {{a constant cannot hold a vector<2xf32>}}
  %w = memory.constant dense<1.0> : vector<2xf32> to memref<2xf32>
  func.return
}

// -----

func.func @view_type(%x: memref<4xf32>) {
  // expected-error @+1 {{a view keeps the element type}}
  %v = memory.view %x : memref<4xf32> to memref<4xi32>
  func.return
}

// -----

func.func @view_space(%x: memref<4xf32>) {
  // expected-error @+1 {{a view keeps the memory space}}
  %v = memory.view %x : memref<4xf32> to memref<4xf32, @sram>
  func.return
}

// -----

func.func @view_size(%x: memref<4xf32>) {
  // expected-error @+1 {{is larger than memref<4xf32>}}
  %v = memory.view %x : memref<4xf32> to memref<5xf32>
  func.return
}

// -----

func.func @no_kernel() {
  // expected-error @+1 {{kernel @k is not defined}}
  memory.launch @k()
  func.return
}

// -----

func.func private @k()
func.func @no_body() {
  // expected-error @+1 {{must have a body of one block}}
  memory.launch @k()
  func.return
}

// -----

!tiled = tensor<3xf32, #layout.tiled<(d0 floordiv 4, d0 mod 4)>>
func.func private @k(%x: tensor<?xf32>, %s: f32) -> !tiled {
  %y = tensor.empty() : !tiled
  func.return %y : !tiled
}
func.func @too_few_inputs() {
  // expected-error @+1 {{needs 2 inputs, but has 0}}
  memory.launch @k()
  func.return
}

// -----

!tiled = tensor<3xf32, #layout.tiled<(d0 floordiv 4, d0 mod 4)>>
func.func private @k(%x: tensor<?xf32>, %s: f32) -> !tiled {
  %y = tensor.empty() : !tiled
  func.return %y : !tiled
}
func.func @element_type(%x: memref<?xi32>, %s: f32, %y: memref<4xf32>, %n: index) {
  // expected-error @+1 {{input 0 must be a memref of f32}}
  memory.launch @k(%x, %s : memref<?xi32>, f32) outs(%y : memref<4xf32>) sizes(%n)
  func.return
}

// -----

!tiled = tensor<3xf32, #layout.tiled<(d0 floordiv 4, d0 mod 4)>>
func.func private @k(%x: tensor<?xf32>, %s: f32) -> !tiled {
  %y = tensor.empty() : !tiled
  func.return %y : !tiled
}
func.func @scalar_type(%x: memref<?xf32>, %s: f64, %y: memref<4xf32>, %n: index) {
  // expected-error @+1 {{input 1 must be f32, not f64}}
  memory.launch @k(%x, %s : memref<?xf32>, f64) outs(%y : memref<4xf32>) sizes(%n)
  func.return
}

// -----

!tiled = tensor<3xf32, #layout.tiled<(d0 floordiv 4, d0 mod 4)>>
func.func private @k(%x: tensor<?xf32>, %s: f32) -> !tiled {
  %y = tensor.empty() : !tiled
  func.return %y : !tiled
}
func.func @no_room_for_the_tile(%x: memref<?xf32>, %s: f32, %y: memref<3xf32>, %n: index) {
  // expected-error @+1 {{output 0, memref<3xf32>, is too small}}
  memory.launch @k(%x, %s : memref<?xf32>, f32) outs(%y : memref<3xf32>) sizes(%n)
  func.return
}

// -----

!tiled = tensor<3xf32, #layout.tiled<(d0 floordiv 4, d0 mod 4)>>
func.func private @k(%x: tensor<?xf32>, %s: f32) -> !tiled {
  %y = tensor.empty() : !tiled
  func.return %y : !tiled
}
func.func @no_sizes(%x: memref<?xf32>, %s: f32, %y: memref<4xf32>, %n: index) {
  // expected-error @+1 {{needs 1 sizes, but has 0}}
  memory.launch @k(%x, %s : memref<?xf32>, f32) outs(%y : memref<4xf32>)
  func.return
}

// -----

memory.space @sram capacity 64
!t = memref<16xf32, @sram>
func.func @two_arenas_at_one_address() {
  // expected-error @+1 {{overlap, and both are alive}}
  %first = memory.arena alignment 64 : memref<64xi8, @sram>
  %second = memory.arena alignment 64 : memref<64xi8, @sram>
  %a = memory.buffer %first[0] : memref<64xi8, @sram> to !t
  %b = memory.buffer %second[0] : memref<64xi8, @sram> to !t
  "memref.copy"(%a, %b) : (!t, !t) -> ()
  func.return
}

// -----

// expected-error @+1 {{too large for a memory space}}
memory.space @sram capacity 9223372036854775807
