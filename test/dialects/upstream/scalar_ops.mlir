// RUN: %roundtrip

// CHECK-LABEL: @flags
func.func @flags(%f: f32, %i: i32, %n: index, %s: f8E8M0FNU) {
  // CHECK-NEXT: arith.remf %f, %f fastmath<nnan> : f32
  %0 = arith.remf %f, %f fastmath<nnan> : f32
  // CHECK-NEXT: arith.extf %f fastmath<contract> : f32 to f64
  %1 = arith.extf %f fastmath<contract> : f32 to f64
  // CHECK-NEXT: arith.truncf %f toward_zero fastmath<fast> : f32 to bf16
  %2 = arith.truncf %f toward_zero fastmath<fast> : f32 to bf16
  // CHECK-NEXT: arith.trunci %i overflow<nsw> : i32 to i8
  %3 = arith.trunci %i overflow<nsw> : i32 to i8
  // CHECK-NEXT: arith.index_castui %n : index to i32
  %4 = arith.index_castui %n : index to i32
  // CHECK-NEXT: arith.cmpf uno, %f, %f fastmath<ninf> {tag} : f32
  %5 = arith.cmpf uno, %f, %f fastmath<ninf> {tag} : f32
  // CHECK-NEXT: arith.cmpi ult, %n, %n {tag} : index
  %6 = arith.cmpi "ult", %n, %n {tag} : index
  // CHECK-NEXT: math.erfc %f : f32
  %7 = math.erfc %f : f32
  // CHECK-NEXT: math.isnan %f : f32
  %8 = math.isnan %f : f32
  // CHECK-NEXT: arith.scaling_extf %f, %s : f32, f8E8M0FNU to f64
  %9 = arith.scaling_extf %f, %s : f32, f8E8M0FNU to f64
  // CHECK-NEXT: affine.max affine_map<(d0)[s0] -> (d0, s0)> (%n)[%n]
  %10 = affine.max affine_map<(d0)[s0] -> (d0, s0)>(%n)[%n]
  return
}

// CHECK-LABEL: @tensors
func.func @tensors(%f: tensor<?xf32>, %i: tensor<?xi8>) {
  // CHECK-NEXT: arith.cmpi slt, %i, %i : tensor<?xi8>
  %c = arith.cmpi slt, %i, %i : tensor<?xi8>
  // CHECK-NEXT: arith.select %c, %f, %f : tensor<?xi1>, tensor<?xf32>
  %0 = arith.select %c, %f, %f : tensor<?xi1>, tensor<?xf32>
  // CHECK-NEXT: arith.sitofp %i : tensor<?xi8> to tensor<?xf32>
  %1 = arith.sitofp %i : tensor<?xi8> to tensor<?xf32>
  // CHECK-NEXT: math.isfinite %f : tensor<?xf32>
  %2 = math.isfinite %f : tensor<?xf32>
  return
}

// -----

// CHECK-LABEL: @since_llvm_22
func.func @since_llvm_22(%f: f32, %i: i32) {
  // CHECK-NEXT: arith.divsi %i, %i exact : i32
  %0 = arith.divsi %i, %i exact : i32
  // CHECK-NEXT: arith.extui %i nneg : i32 to i64
  %1 = arith.extui %i nneg : i32 to i64
  // CHECK-NEXT: math.clampf %f to [%f, %f] : f32
  %2 = math.clampf %f to [%f, %f] : f32
  // CHECK-NEXT: %sin, %cos = math.sincos %f : f32
  %sin, %cos = math.sincos %f : f32
  return
}
