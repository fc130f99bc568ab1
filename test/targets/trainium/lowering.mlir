// RUN: layline-opt %s -p 'layline-specialize{shapes="arg0=256x512"},layline-simplify,layline-assign-layouts{target=trainium machine=trn1}' | filecheck %s --check-prefix LAYOUT
// RUN: layline-opt %s -p 'layline-to-trainium{machine=trn1 shapes="arg0=256x512"}' | filecheck %s
// RUN: not layline-opt %s -p layline-to-trainium 2>&1 | filecheck %s --check-prefix DYNAMIC
// RUN: not layline-opt %s -p 'layline-specialize{shapes="arg0=2x3"}' 2>&1 | filecheck %s --check-prefix MISFIT
// RUN: not layline-opt %s -p layline-trainium-tile 2>&1 | filecheck %s --check-prefix TILE
// RUN: not layline-opt %s -p layline-trainium-synchronize 2>&1 | filecheck %s --check-prefix SYNC

// DYNAMIC: error: argument 0 is dynamic; give its shape
// MISFIT: error: the shape 2x3 does not fit tensor<?x512xf32>
// TILE: error: layline-trainium-tile needs the layouts of layline-assign-layouts{target=trainium}
// SYNC: error: layline-trainium-synchronize needs layline-trainium-tile first

// The first product swaps its operands, and so leaves its result as the second one needs it.
// LAYOUT: nn.fused -> tensor<256x1024xf32, #layout.tiled<(d1 mod 128 on partition, d1 floordiv 128, d0), space = "sbuf">>
// LAYOUT-NOT: layout.convert
// LAYOUT: nn.fused

// CHECK: memory.space @sbuf capacity 196608
// CHECK: func.func @main(%x: memref<256x512xf32>, {{.*}} trainium.machine = "trn1"
// CHECK: trainium.transpose {{.*}} on tensor
// CHECK: trainium.next_tile
// CHECK: trainium.dma_copy ins(%v[
// CHECK: trainium.matmul {{.*}} with(%{{.*}}) wait(
// CHECK-NOT: trainium.transpose
// CHECK: trainium.dma_copy ins(%w[
// CHECK: trainium.matmul
// CHECK: func.return
func.func @main(%x: tensor<?x512xf32>, %v: tensor<512x1024xf32>, %w: tensor<1024x512xf32>) -> tensor<?x512xf32> {
  %c0 = arith.constant 0 : index
  %zero = arith.constant 0.0 : f32
  %rows = tensor.dim %x, %c0 : tensor<?x512xf32>
  %e1 = tensor.empty(%rows) : tensor<?x1024xf32>
  %z1 = linalg.fill ins(%zero : f32) outs(%e1 : tensor<?x1024xf32>) -> tensor<?x1024xf32>
  %h = linalg.matmul ins(%x, %v : tensor<?x512xf32>, tensor<512x1024xf32>) outs(%z1 : tensor<?x1024xf32>) -> tensor<?x1024xf32>
  %e2 = tensor.empty(%rows) : tensor<?x512xf32>
  %z2 = linalg.fill ins(%zero : f32) outs(%e2 : tensor<?x512xf32>) -> tensor<?x512xf32>
  %y = linalg.matmul ins(%h, %w : tensor<?x1024xf32>, tensor<1024x512xf32>) outs(%z2 : tensor<?x512xf32>) -> tensor<?x512xf32>
  return %y : tensor<?x512xf32>
}
