// RUN: %roundtrip
// RUN: layline-opt %s -p cse,dce,canonicalize | FileCheck %s

// CHECK-LABEL: @windows
func.func @windows(%len: tensor<?xi32>, %x: tensor<?xf32>, %count: index) -> tensor<?x512xf32> {
  // CHECK: %cells, %total = ragged.offsets %len, %len multiples [1, 16] : tensor<?xi32>, tensor<?xi32> -> tensor<?xi64>
  %cells, %total = ragged.offsets %len, %len multiples [1, 16] : tensor<?xi32>, tensor<?xi32> -> tensor<?xi64>
  // CHECK: ragged.map %count sizes(%total) -> tensor<?x512xf32> {
  %y = ragged.map %count sizes(%total) -> tensor<?x512xf32> {
  ^bb0(%b: index):
    // CHECK: ragged.lookup %len[%b] {ragged.schedule = #ragged.schedule<pad_loops = 16, split = 4>}
    %n = ragged.lookup %len[%b] {ragged.schedule = #ragged.schedule<split = 4, pad_loops = 16>} : tensor<?xi32>
    %start = ragged.lookup %cells[%b] : tensor<?xi64>
    // CHECK: ragged.slice %x[%start] sizes(%n, %n) as <(d0, d1 ragged 16)> : tensor<?xf32> to tensor<?x?xf32>
    %s = ragged.slice %x[%start] sizes(%n, %n) as <(d0, d1 ragged 16)> : tensor<?xf32> to tensor<?x?xf32>
    // CHECK: ragged.store %s into 0[%start] room(%total) corner(%b, %b) : tensor<?x?xf32>
    ragged.store %s into 0[%start] room(%total) corner(%b, %b) : tensor<?x?xf32>
    // CHECK: ragged.work %n
    ragged.work %n
  // CHECK: } {ragged.schedule = #ragged.schedule<balance = false>}
  } {ragged.schedule = #ragged.schedule<balance = false>}
  return %y : tensor<?x512xf32>
}
