// RUN: layline-opt %s -p 'layline-simplify,layline-pim-prepare{resident=0}' | filecheck %s --check-prefix=PREPARED
// RUN: layline-opt %s -p 'layline-simplify,layline-pim-prepare{machine=attacc resident=0},layline-assign-layouts{target=pim machine=attacc},layline-pim-schedule' | layline-opt | filecheck %s
// RUN: layline-opt %s -p 'layline-to-pim{machine=attacc resident=0}' --print-op-generic | layline-opt -p cse,dce,canonicalize,layline-pim-commands | filecheck %s --check-prefix=ATTACC
// RUN: layline-opt %s -p 'layline-to-pim{machine="gddr6-aim" resident=0}' | layline-opt | filecheck %s --check-prefix=AIM
// RUN: layline-opt %s -p 'layline-to-pim{machine="hbm-pim" resident=0}' | layline-opt | filecheck %s --check-prefix=HBM
// RUN: layline-opt %s -p 'layline-to-pim{machine=attacc}' | filecheck %s --check-prefix=HOST

!vector = tensor<1024xf16>

func.func @main(%w: tensor<1024x1024xf16>, %x: !vector, %bias: !vector) -> !vector {
  %empty = tensor.empty() : !vector
  %squares = linalg.mul ins(%x, %x : !vector, !vector) outs(%empty : !vector) -> !vector
  %y = linalg.matvec ins(%w, %squares : tensor<1024x1024xf16>, !vector) outs(%bias : !vector) -> !vector
  %z = linalg.exp ins(%y : !vector) outs(%empty : !vector) -> !vector
  return %z : !vector
}

// PREPARED:      %w: tensor<1024x1024xf16> {layout.stored}
// PREPARED-NOT:  nn.fused
// PREPARED:      iterator_types = ["parallel"]
// PREPARED:      iterator_types = ["parallel", "reduction"]
// PREPARED:      math.exp

// CHECK:      pim.machine = "attacc"
// CHECK:      %w: tensor<1024x1024xf16, #layout.tiled<({{.*}} on channel, {{.*}} on bank, {{.*}}), space = "pim">>
// CHECK:      pim.launch -> tensor<1024xf16> {
// CHECK-NEXT:   linalg.generic
// CHECK:        pim.yield
// CHECK-NEXT: } program {
// CHECK-NEXT:   pim.group channels [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15] {
// CHECK-NEXT:     pim.clear matrix 0 outputs {{[0-9]+}} accumulator 0
// CHECK-NEXT:     pim.write matrix 0 item 0 start 0 steps {{[0-9]+}} buffer 0
// CHECK-NEXT:     pim.mac matrix 0 address 0 outputs {{[0-9]+}} steps {{[0-9]+}} buffer 0 accumulator 0
// CHECK:          pim.read matrix 0 item 0 start 0 outputs {{[0-9]+}} accumulator 0
// CHECK:      math.exp

// ATTACC:      attacc.wr_gb
// ATTACC:      attacc.barrier
// ATTACC-NEXT: attacc.mac_ab
// ATTACC:      attacc.mv_sb

// AIM:      aim.wr_bias
// AIM-NEXT: aim.wr_gb
// AIM-NEXT: aim.mac_abk
// AIM-NEXT: aim.rd_mac

// HBM:      hbm_pim.all_bank_mode
// HBM-NEXT: hbm_pim.load_program
// HBM-NEXT: hbm_pim.zero
// HBM-NEXT: hbm_pim.broadcast
// HBM-NEXT: hbm_pim.mac
// HBM:      hbm_pim.single_bank_mode
// HBM-NEXT: hbm_pim.read_each

// HOST:     func.func @main
// HOST-NOT: pim.launch
