// RUN: layline-opt %s -p 'layline-to-cpu{machine=avx512}' --elide-constants | filecheck %s

// LP-GEMM: each product stores its tiles in the order that the next one reads them.
#panels = #layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>

// CHECK: layout.conversions = 0
// CHECK: memory.constant {{.*}} to memref<2x128x64xf32>
// CHECK-COUNT-3: memory.launch @contraction
// CHECK-NOT: memory.launch
// CHECK: cpu.gemm initial <column_loop = 1, rows = 6, vectors = 4,
// CHECK-SAME: (%{{[^:]*}}: tensor<48x128xf32>,
// CHECK: cpu.return %{{.*}} : tensor<48x128xf32, #layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>>
// CHECK: cpu.gemm intermediate <
// CHECK-SAME: (%{{[^:]*}}: tensor<48x128xf32, #layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>>,
// CHECK: cpu.return %{{.*}} : tensor<48x128xf32, #layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>>
// CHECK: cpu.gemm ending <
// CHECK-SAME: (%{{[^:]*}}: tensor<48x128xf32, #layout.tiled<(d1 floordiv 64, d0, d1 mod 64)>>,
// CHECK: cpu.return %{{.*}} : tensor<48x128xf32>
func.func @chain(%x: tensor<48x128xf32>) -> (tensor<48x128xf32>) {
  %zero = arith.constant 0.0 : f32
  %w0 = arith.constant dense_resource<w0> : tensor<128x128xf32>
  %empty_48x128 = tensor.empty() : tensor<48x128xf32>
  %zeros_48x128 = linalg.fill ins(%zero : f32) outs(%empty_48x128 : tensor<48x128xf32>) -> tensor<48x128xf32>
  %y0 = linalg.matmul ins(%x, %w0 : tensor<48x128xf32>, tensor<128x128xf32>)
      outs(%zeros_48x128 : tensor<48x128xf32>) -> tensor<48x128xf32>
  %packed0 = layout.pin %y0 as #panels : tensor<48x128xf32>
  %w1 = arith.constant dense_resource<w1> : tensor<128x128xf32>
  %y1 = linalg.matmul ins(%packed0, %w1 : tensor<48x128xf32>, tensor<128x128xf32>)
      outs(%zeros_48x128 : tensor<48x128xf32>) -> tensor<48x128xf32>
  %packed1 = layout.pin %y1 as #panels : tensor<48x128xf32>
  %w2 = arith.constant dense_resource<w2> : tensor<128x128xf32>
  %y2 = linalg.matmul ins(%packed1, %w2 : tensor<48x128xf32>, tensor<128x128xf32>)
      outs(%zeros_48x128 : tensor<48x128xf32>) -> tensor<48x128xf32>
  return %y2 : tensor<48x128xf32>
}
