// RUN: %roundtrip
// RUN: layline-opt %s -p canonicalize,cse | filecheck %s --check-prefix CLEAN

#nchw16c = #layout.tiled<(d0, d1 floordiv 16, d2, d1 mod 16), pad = [0:0, 0:0, 1:1], fill = -inf>
#spread = #layout.tiled<(copies 4 on bank, d0, d1 on partition, d2), space = "sbuf">

// CHECK: layout.convert %x : tensor<?x32x7xf32> to tensor<?x32x7xf32, #layout.tiled<(d0, d1 floordiv 16, d2, d1 mod 16), pad = [0:0, 0:0, 1:1], fill = -inf>>
// CHECK: to tensor<?x32x7xf32, #layout.tiled<(copies 4 on bank, d0, d1 on partition, d2), space = "sbuf">>
// CHECK: layout.pin %back as #layout.tiled<(d2, d1, d0)> : tensor<?x32x7xf32>
// CLEAN-NOT: layout.convert
// CLEAN: layout.pin %x
func.func @there_and_back(%x: tensor<?x32x7xf32>) -> tensor<?x32x7xf32> {
  %a = layout.convert %x : tensor<?x32x7xf32> to tensor<?x32x7xf32, #nchw16c>
  %b = layout.convert %a : tensor<?x32x7xf32, #nchw16c> to tensor<?x32x7xf32, #spread>
  %back = layout.convert %b : tensor<?x32x7xf32, #spread> to tensor<?x32x7xf32>
  %pinned = layout.pin %back as #layout.tiled<(d2, d1, d0)> : tensor<?x32x7xf32>
  return %pinned : tensor<?x32x7xf32>
}
