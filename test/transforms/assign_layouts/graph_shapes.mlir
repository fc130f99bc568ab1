// RUN: layline-opt %s --split-input-file -p 'layline-to-cpu{machine=avx512}' \
// RUN:   --elide-constants | filecheck %s

// Graphs on which compilers that decide locally leave transposes behind. The number of launches
// shows that no copy is left under another name. The weights' values do not matter here.

// A reshape between a convolution and a normalisation must not keep the transposes apart.
// CHECK-LABEL: @reshape_before_norm(
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-3: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @reshape_before_norm(%x: tensor<1x18x18x32xf32>) -> (tensor<1x16x16x32xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty_1x32x18x18 = tensor.empty() : tensor<1x32x18x18xf32>
  %in = linalg.transpose ins(%x : tensor<1x18x18x32xf32>)
      outs(%empty_1x32x18x18 : tensor<1x32x18x18xf32>) permutation = [0, 3, 1, 2]
  %a_filter = arith.constant dense_resource<a_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x17x17 = tensor.empty() : tensor<1x32x17x17xf32>
  %zeros_1x32x17x17 = linalg.fill ins(%zero : f32) outs(%empty_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %a = linalg.conv_2d_nchw_fchw ins(%in, %a_filter : tensor<1x32x18x18xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %rows = tensor.collapse_shape %a [[0], [1], [2, 3]] : tensor<1x32x17x17xf32> into tensor<1x32x289xf32>
  %normal = nn.layer_norm %rows axes [2] epsilon 1.0e-05 : tensor<1x32x289xf32> -> tensor<1x32x289xf32>
  %image = tensor.expand_shape %normal [[0], [1], [2, 3]] output_shape [1, 32, 17, 17]
      : tensor<1x32x289xf32> into tensor<1x32x17x17xf32>
  %b_filter = arith.constant dense_resource<b_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x16x16 = tensor.empty() : tensor<1x32x16x16xf32>
  %zeros_1x32x16x16 = linalg.fill ins(%zero : f32) outs(%empty_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %b = linalg.conv_2d_nchw_fchw ins(%image, %b_filter : tensor<1x32x17x17xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %empty_1x16x16x32 = tensor.empty() : tensor<1x16x16x32xf32>
  %out = linalg.transpose ins(%b : tensor<1x32x16x16xf32>)
      outs(%empty_1x16x16x32 : tensor<1x16x16x32xf32>) permutation = [0, 2, 3, 1]
  return %out : tensor<1x16x16x32xf32>
}

// -----

// The two transposes at a U-Net's boundary must not multiply along its skip connections.
// CHECK-LABEL: @unet_boundary(
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-3: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @unet_boundary(%x: tensor<1x18x18x32xf32>) -> (tensor<1x15x15x32xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty_1x32x18x18 = tensor.empty() : tensor<1x32x18x18xf32>
  %in = linalg.transpose ins(%x : tensor<1x18x18x32xf32>)
      outs(%empty_1x32x18x18 : tensor<1x32x18x18xf32>) permutation = [0, 3, 1, 2]
  %down_filter = arith.constant dense_resource<down_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x17x17 = tensor.empty() : tensor<1x32x17x17xf32>
  %zeros_1x32x17x17 = linalg.fill ins(%zero : f32) outs(%empty_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %down = linalg.conv_2d_nchw_fchw ins(%in, %down_filter : tensor<1x32x18x18xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %middle_filter = arith.constant dense_resource<middle_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x16x16 = tensor.empty() : tensor<1x32x16x16xf32>
  %zeros_1x32x16x16 = linalg.fill ins(%zero : f32) outs(%empty_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %middle = linalg.conv_2d_nchw_fchw ins(%down, %middle_filter : tensor<1x32x17x17xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %skip = tensor.extract_slice %down[0, 0, 1, 1] [1, 32, 16, 16] [1, 1, 1, 1]
      : tensor<1x32x17x17xf32> to tensor<1x32x16x16xf32>
  %sum = linalg.add ins(%middle, %skip : tensor<1x32x16x16xf32>, tensor<1x32x16x16xf32>)
      outs(%empty_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %up_filter = arith.constant dense_resource<up_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x15x15 = tensor.empty() : tensor<1x32x15x15xf32>
  %zeros_1x32x15x15 = linalg.fill ins(%zero : f32) outs(%empty_1x32x15x15 : tensor<1x32x15x15xf32>) -> tensor<1x32x15x15xf32>
  %up = linalg.conv_2d_nchw_fchw ins(%sum, %up_filter : tensor<1x32x16x16xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x15x15 : tensor<1x32x15x15xf32>) -> tensor<1x32x15x15xf32>
  %empty_1x15x15x32 = tensor.empty() : tensor<1x15x15x32xf32>
  %out = linalg.transpose ins(%up : tensor<1x32x15x15xf32>)
      outs(%empty_1x15x15x32 : tensor<1x15x15x32xf32>) permutation = [0, 2, 3, 1]
  return %out : tensor<1x15x15x32xf32>
}

// -----

// Each convolution stores its half of the concatenation, and both readers share it.
// CHECK-LABEL: @concat_with_fan_out(
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-4: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @concat_with_fan_out(%x: tensor<1x18x18x32xf32>) -> (tensor<1x16x16x32xf32>, tensor<1x16x16x32xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty_1x32x18x18 = tensor.empty() : tensor<1x32x18x18xf32>
  %in = linalg.transpose ins(%x : tensor<1x18x18x32xf32>)
      outs(%empty_1x32x18x18 : tensor<1x32x18x18xf32>) permutation = [0, 3, 1, 2]
  %a_filter = arith.constant dense_resource<a_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x17x17 = tensor.empty() : tensor<1x32x17x17xf32>
  %zeros_1x32x17x17 = linalg.fill ins(%zero : f32) outs(%empty_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %a = linalg.conv_2d_nchw_fchw ins(%in, %a_filter : tensor<1x32x18x18xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %b_filter = arith.constant dense_resource<b_filter> : tensor<32x32x2x2xf32>
  %b = linalg.conv_2d_nchw_fchw ins(%in, %b_filter : tensor<1x32x18x18xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %both = tensor.concat dim(1) %a, %b : (tensor<1x32x17x17xf32>, tensor<1x32x17x17xf32>) -> tensor<1x64x17x17xf32>
  %c_filter = arith.constant dense_resource<c_filter> : tensor<32x64x2x2xf32>
  %empty_1x32x16x16 = tensor.empty() : tensor<1x32x16x16xf32>
  %zeros_1x32x16x16 = linalg.fill ins(%zero : f32) outs(%empty_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %c = linalg.conv_2d_nchw_fchw ins(%both, %c_filter : tensor<1x64x17x17xf32>, tensor<32x64x2x2xf32>)
      outs(%zeros_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %empty_1x16x16x32 = tensor.empty() : tensor<1x16x16x32xf32>
  %out0 = linalg.transpose ins(%c : tensor<1x32x16x16xf32>)
      outs(%empty_1x16x16x32 : tensor<1x16x16x32xf32>) permutation = [0, 2, 3, 1]
  %d_filter = arith.constant dense_resource<d_filter> : tensor<32x64x2x2xf32>
  %d = linalg.conv_2d_nchw_fchw ins(%both, %d_filter : tensor<1x64x17x17xf32>, tensor<32x64x2x2xf32>)
      outs(%zeros_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %out1 = linalg.transpose ins(%d : tensor<1x32x16x16xf32>)
      outs(%empty_1x16x16x32 : tensor<1x16x16x32xf32>) permutation = [0, 2, 3, 1]
  return %out0, %out1 : tensor<1x16x16x32xf32>, tensor<1x16x16x32xf32>
}

// -----

// Layouts pass through any op by its indexing maps, so a reduction needs no rule of its own.
// CHECK-LABEL: @mean_between_convolutions(
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-4: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @mean_between_convolutions(%x: tensor<1x18x18x32xf32>) -> (tensor<1x16x16x32xf32>) {
  %zero = arith.constant 0.0 : f32
  %empty_1x32x18x18 = tensor.empty() : tensor<1x32x18x18xf32>
  %in = linalg.transpose ins(%x : tensor<1x18x18x32xf32>)
      outs(%empty_1x32x18x18 : tensor<1x32x18x18xf32>) permutation = [0, 3, 1, 2]
  %a_filter = arith.constant dense_resource<a_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x17x17 = tensor.empty() : tensor<1x32x17x17xf32>
  %zeros_1x32x17x17 = linalg.fill ins(%zero : f32) outs(%empty_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %a = linalg.conv_2d_nchw_fchw ins(%in, %a_filter : tensor<1x32x18x18xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %empty_1x32 = tensor.empty() : tensor<1x32xf32>
  %zeros_1x32 = linalg.fill ins(%zero : f32) outs(%empty_1x32 : tensor<1x32xf32>) -> tensor<1x32xf32>
  %total = linalg.reduce { arith.addf } ins(%a : tensor<1x32x17x17xf32>)
      outs(%zeros_1x32 : tensor<1x32xf32>) dimensions = [2, 3]
  %spread = linalg.broadcast ins(%total : tensor<1x32xf32>) outs(%empty_1x32x17x17 : tensor<1x32x17x17xf32>) dimensions = [2, 3]
  %scaled = linalg.mul ins(%a, %spread : tensor<1x32x17x17xf32>, tensor<1x32x17x17xf32>)
      outs(%empty_1x32x17x17 : tensor<1x32x17x17xf32>) -> tensor<1x32x17x17xf32>
  %b_filter = arith.constant dense_resource<b_filter> : tensor<32x32x2x2xf32>
  %empty_1x32x16x16 = tensor.empty() : tensor<1x32x16x16xf32>
  %zeros_1x32x16x16 = linalg.fill ins(%zero : f32) outs(%empty_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %b = linalg.conv_2d_nchw_fchw ins(%scaled, %b_filter : tensor<1x32x17x17xf32>, tensor<32x32x2x2xf32>)
      outs(%zeros_1x32x16x16 : tensor<1x32x16x16xf32>) -> tensor<1x32x16x16xf32>
  %empty_1x16x16x32 = tensor.empty() : tensor<1x16x16x32xf32>
  %out = linalg.transpose ins(%b : tensor<1x32x16x16xf32>)
      outs(%empty_1x16x16x32 : tensor<1x16x16x32xf32>) permutation = [0, 2, 3, 1]
  return %out : tensor<1x16x16x32xf32>
}

// -----

// The transposes to heads and back, which T5 has in every layer, are only indexing.
// CHECK-LABEL: @head_transposes(
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-3: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @head_transposes(%x: tensor<64x256xf32>, %scores: tensor<4x64x64xf32>) -> (tensor<64x256xf32>) {
  %zero = arith.constant 0.0 : f32
  %wv = arith.constant dense_resource<wv> : tensor<256x256xf32>
  %empty_64x256 = tensor.empty() : tensor<64x256xf32>
  %zeros_64x256 = linalg.fill ins(%zero : f32) outs(%empty_64x256 : tensor<64x256xf32>) -> tensor<64x256xf32>
  %v = linalg.matmul ins(%x, %wv : tensor<64x256xf32>, tensor<256x256xf32>)
      outs(%zeros_64x256 : tensor<64x256xf32>) -> tensor<64x256xf32>
  %split = tensor.expand_shape %v [[0], [1, 2]] output_shape [64, 4, 64]
      : tensor<64x256xf32> into tensor<64x4x64xf32>
  %empty_4x64x64 = tensor.empty() : tensor<4x64x64xf32>
  %heads = linalg.transpose ins(%split : tensor<64x4x64xf32>)
      outs(%empty_4x64x64 : tensor<4x64x64xf32>) permutation = [1, 0, 2]
  %zeros_4x64x64 = linalg.fill ins(%zero : f32) outs(%empty_4x64x64 : tensor<4x64x64xf32>) -> tensor<4x64x64xf32>
  %mixed = linalg.batch_matmul ins(%scores, %heads : tensor<4x64x64xf32>, tensor<4x64x64xf32>)
      outs(%zeros_4x64x64 : tensor<4x64x64xf32>) -> tensor<4x64x64xf32>
  %empty_64x4x64 = tensor.empty() : tensor<64x4x64xf32>
  %tokens = linalg.transpose ins(%mixed : tensor<4x64x64xf32>)
      outs(%empty_64x4x64 : tensor<64x4x64xf32>) permutation = [1, 0, 2]
  %joined = tensor.collapse_shape %tokens [[0], [1, 2]] : tensor<64x4x64xf32> into tensor<64x256xf32>
  %wo = arith.constant dense_resource<wo> : tensor<256x256xf32>
  %out = linalg.matmul ins(%joined, %wo : tensor<64x256xf32>, tensor<256x256xf32>)
      outs(%zeros_64x256 : tensor<64x256xf32>) -> tensor<64x256xf32>
  return %out : tensor<64x256xf32>
}

// -----

// Slices of stacked weights are read where they lie, with no transposed second copy.
// CHECK-LABEL: @stacked_weights(
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-2: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @stacked_weights(%x: tensor<1x128xf32>, %stack: tensor<2x128x128xf32>) -> (tensor<1x128xf32>) {
  %zero = arith.constant 0.0 : f32
  %layer0 = tensor.extract_slice %stack[0, 0, 0] [1, 128, 128] [1, 1, 1]
      : tensor<2x128x128xf32> to tensor<128x128xf32>
  %empty_128x128 = tensor.empty() : tensor<128x128xf32>
  %w0 = linalg.transpose ins(%layer0 : tensor<128x128xf32>)
      outs(%empty_128x128 : tensor<128x128xf32>) permutation = [1, 0]
  %empty_1x128 = tensor.empty() : tensor<1x128xf32>
  %zeros_1x128 = linalg.fill ins(%zero : f32) outs(%empty_1x128 : tensor<1x128xf32>) -> tensor<1x128xf32>
  %y0 = linalg.matmul ins(%x, %w0 : tensor<1x128xf32>, tensor<128x128xf32>)
      outs(%zeros_1x128 : tensor<1x128xf32>) -> tensor<1x128xf32>
  %layer1 = tensor.extract_slice %stack[1, 0, 0] [1, 128, 128] [1, 1, 1]
      : tensor<2x128x128xf32> to tensor<128x128xf32>
  %w1 = linalg.transpose ins(%layer1 : tensor<128x128xf32>)
      outs(%empty_128x128 : tensor<128x128xf32>) permutation = [1, 0]
  %y1 = linalg.matmul ins(%y0, %w1 : tensor<1x128xf32>, tensor<128x128xf32>)
      outs(%zeros_1x128 : tensor<1x128xf32>) -> tensor<1x128xf32>
  return %y1 : tensor<1x128xf32>
}

// -----

// The packed layout reaches the cache of keys, which is updated in it and never converted.
// CHECK-LABEL: @key_cache(
// CHECK-SAME: layout.stored = tensor<1024x64xf32, #layout.tiled<(d0 floordiv 64, d1, d0 mod 64)>>
// CHECK-SAME: layout.conversions = 0 :
// CHECK-COUNT-2: memory.launch
// CHECK-NOT: memory.launch
// CHECK: func.return
func.func @key_cache(%q: tensor<6x64xf32>, %k: tensor<1x64xf32>, %at: index,
    %keys: tensor<1024x64xf32> {layout.state = 1}) -> (tensor<6x1024xf32>, tensor<1024x64xf32>) {
  %zero = arith.constant 0.0 : f32
  %all = tensor.insert_slice %k into %keys[%at, 0] [1, 64] [1, 1]
      : tensor<1x64xf32> into tensor<1024x64xf32>
  %empty = tensor.empty() : tensor<6x1024xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%empty : tensor<6x1024xf32>) -> tensor<6x1024xf32>
  %scores = linalg.matmul_transpose_b ins(%q, %all : tensor<6x64xf32>, tensor<1024x64xf32>)
      outs(%zeros : tensor<6x1024xf32>) -> tensor<6x1024xf32>
  return %scores, %all : tensor<6x1024xf32>, tensor<1024x64xf32>
}
