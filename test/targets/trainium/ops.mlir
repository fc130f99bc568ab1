// RUN: %roundtrip
// RUN: layline-opt %s -p cse,dce,canonicalize | filecheck %s

memory.space @sbuf capacity 196608 alignment 32
memory.space @psum capacity 16384 alignment 32 banks 8

func.func @main(%x: memref<300x64xf32>) {
  %sbuf = memory.arena alignment 32 : memref<1024xi8, @sbuf>
  %psum = memory.arena alignment 32 : memref<2048xi8, @psum>
  %a = memory.buffer %sbuf[0] : memref<1024xi8, @sbuf> to memref<64xf32, @sbuf>
  %b = memory.buffer %sbuf[256] : memref<1024xi8, @sbuf> to memref<64xf32, @sbuf>
  %n = memory.buffer %sbuf[512] : memref<1024xi8, @sbuf> to memref<64xi32, @sbuf>
  %sum = memory.buffer %psum[0] : memref<2048xi8, @psum> to memref<64xf32, @psum>
  // CHECK: trainium.for %i, %rows = 300 by 128 {
  trainium.for %i, %rows = 300 by 128 {
    // CHECK-NEXT: %tile = trainium.next_tile %a, %b : memref<64xf32, @sbuf>
    %tile = trainium.next_tile %a, %b : memref<64xf32, @sbuf>
    // CHECK-NEXT: trainium.dma_copy ins(%x[8192 * %i](%rows by 64, 64 by 1)) outs(%tile[0](%rows, 64 by 1)) wait(1 lag 1) signal 0
    trainium.dma_copy ins(%x[8192 * %i](%rows by 64, 64 by 1)) outs(%tile[0](%rows, 64 by 1))
        wait(1 lag 1) signal 0
    // CHECK-NEXT: trainium.matmul ins({{.*}}) outs(%sum[0](64, 64 by 1)) with(%i) wait(0) signal 1
    trainium.matmul ins(%tile[0](%rows, 64 by 1), %tile[0](%rows, 64 by 1))
        outs(%sum[0](64, 64 by 1)) with(%i) wait(0) signal 1
    // CHECK-NEXT: trainium.for %j, %part = %rows by 32 {
    trainium.for %j, %part = %rows by 32 {
      // CHECK-NEXT: trainium.iota outs(%n[63](%part from 32 * %j, 64 by -1)) with(128 * %i + 32 * %j + -5, 1, 0)
      trainium.iota outs(%n[63](%part from 32 * %j, 64 by -1)) with(128 * %i + 32 * %j + -5, 1, 0)
    }
  }
  // CHECK: trainium.activation <mulf, exp> ins(%sum[0](64, 64 by 1), 5.000000e-01 : f32) outs(%a[0](64, 64 by 1)) wait(1)
  trainium.activation <mulf, exp> ins(%sum[0](64, 64 by 1), 0.5 : f32) outs(%a[0](64, 64 by 1)) wait(1)
  // CHECK-NEXT: trainium.tensor_scalar <subf.reversed, maximumf> ins({{.*}}, %b[0](64), 0xff800000 : f32)
  trainium.tensor_scalar <subf.reversed, maximumf>
      ins(%a[0](64, 64 by 1), %b[0](64), 0xFF800000 : f32) outs(%a[0](64, 64 by 1))
  // CHECK-NEXT: trainium.tensor_copy ins(%sum[0](64)) outs(%a[0](64 from 64)) on scalar
  trainium.tensor_copy ins(%sum[0](64)) outs(%a[0](64 from 64)) on scalar
  // CHECK-NEXT: trainium.check ins(%n[0](1)) "must not be zero"
  trainium.check ins(%n[0](1)) "must not be zero"
  return
}
