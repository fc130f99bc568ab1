// DEFINE: %{stored} = layline-ragged-simplify,layline-ragged-choose-storage{machine=avx512}
// DEFINE: %{fused} = %{stored},layline-ragged-fuse-storage,layline-ragged-fuse-loops

// RUN: layline-opt %S/Inputs/scheduled.lay -p '%{stored}' | FileCheck %s --check-prefix=STORAGE
// STORAGE: ragged.map
// STORAGE: } {ragged.layouts = [#layout.tiled<(d0 ragged 16, d1 ragged 16)>]}
// STORAGE: } {ragged.stored}

// The projection leaves the map, and the scores get a table of their own.
// RUN: layline-opt %S/Inputs/scheduled.lay -p '%{fused}' | FileCheck %s --check-prefix=FUSED
// FUSED-NOT: ragged.map
// FUSED: nn.fused -> tensor<?x8xf32>
// FUSED: ragged.offsets %len, %len multiples [16, 16]
// FUSED: ragged.store {{.*}} as <(d0 ragged 16, d1 ragged 16)> : tensor<?x?xf32>

// Both loops of the scores are padded. The sum over them is not.
// RUN: layline-opt %S/Inputs/scheduled.lay -p '%{fused},layline-ragged-pad-loops' --remarks 2>&1 >/dev/null \
// RUN:   | FileCheck %s --check-prefix=PAD
// PAD: scheduled.lay:3:{{.*}} runs as one dense loop
// PAD: scheduled.lay:4:{{.*}} pads a loop to a multiple of 4
// PAD: scheduled.lay:4:{{.*}} pads a loop to a multiple of 4
// PAD: scheduled.lay:5:{{.*}} pads a loop to a multiple of 4
// PAD-NOT: pads a loop

// RUN: layline-opt %S/Inputs/split.lay -p '%{fused},layline-ragged-split' | FileCheck %s --check-prefix=SPLIT
// SPLIT: %[[WHOLE:[0-9]+]] = arith.muli
// SPLIT: %[[TAIL:[0-9]+]] = arith.subi %[[N:[0-9]+]], %[[WHOLE]]
// SPLIT: ragged.slice %X[{{.*}}] sizes(%[[WHOLE]]) room(%[[N]])
// SPLIT: ragged.slice %X[{{.*}}] sizes(%[[TAIL]]) room(%[[N]]) corner(%[[WHOLE]])
// SPLIT: ragged.store {{.*}} room(%[[N]]) corner(%[[WHOLE]])

// RUN: layline-opt %s -p layline-ragged-fuse-horizontally,layline-ragged-balance,layline-ragged-prelude \
// RUN:   | FileCheck %s
// CHECK-LABEL: @independent
// CHECK: %[[TABLE:.*]] = nn.scan
// CHECK-NOT: nn.scan
// CHECK: ragged.map %count {{.*}} -> tensor<?xf32>, tensor<?xf32>
// CHECK: ragged.lookup %[[TABLE]]
// CHECK: ragged.store {{.*}} into 0
// CHECK: ragged.store {{.*}} into 1
// CHECK: %[[WORK:.*]] = arith.addi %n, %n
// CHECK: ragged.work %[[WORK]]
// CHECK-NOT: ragged.map
func.func @independent(%len: tensor<?xi64>, %x: tensor<?xf32>, %count: index) -> (tensor<?xf32>, tensor<?xf32>) {
  %unused, %cells = ragged.offsets %len, %len : tensor<?xi64>, tensor<?xi64> -> tensor<?xi64>
  %rows, %tokens = ragged.offsets %len : tensor<?xi64> -> tensor<?xi64>
  %y = ragged.map %count sizes(%tokens) -> tensor<?xf32> {
  ^bb0(%b: index):
    %start = ragged.lookup %rows[%b] : tensor<?xi64>
    %n = ragged.lookup %len[%b] : tensor<?xi64>
    %s = ragged.slice %x[%start] sizes(%n) : tensor<?xf32> to tensor<?xf32>
    %p = nn.softmax %s axes [0] : tensor<?xf32> -> tensor<?xf32>
    ragged.store %p into 0[%start] : tensor<?xf32>
  }
  %again, %total = ragged.offsets %len : tensor<?xi64> -> tensor<?xi64>
  %z = ragged.map %count sizes(%total) -> tensor<?xf32> {
  ^bb0(%b: index):
    %start = ragged.lookup %again[%b] : tensor<?xi64>
    %n = ragged.lookup %len[%b] : tensor<?xi64>
    %s = ragged.slice %x[%start] sizes(%n) : tensor<?xf32> to tensor<?xf32>
    %p = nn.rms_norm %s axes [0] epsilon 1.0e-05 : tensor<?xf32> -> tensor<?xf32>
    ragged.store %p into 0[%start] : tensor<?xf32>
  }
  return %y, %z : tensor<?xf32>, tensor<?xf32>
}

// RUN: not layline-opt %S/Inputs/scheduled.lay -p layline-assign-layouts 2>&1 | FileCheck %s --check-prefix=EARLY
// EARLY: scheduled.lay:3:{{.*}} run layline-ragged first
// RUN: not layline-opt %S/Inputs/scheduled.lay -p layline-bufferize 2>&1 | FileCheck %s --check-prefix=BUFFERS
// BUFFERS: scheduled.lay:{{.*}} run layline-ragged first
