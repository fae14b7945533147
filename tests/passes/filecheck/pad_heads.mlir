// RUN: shapewise-opt %s -p "sw-pad-heads{multiple=16}" | filecheck %s
// RUN: shapewise-opt %s -p "sw-pad-heads{multiple=16},sw-pad-heads{multiple=16}" | shapewise-opt | filecheck %s
// RUN: shapewise-opt %s -p sw-pad-heads | filecheck %s --check-prefix=PLANNED
// RUN: not shapewise-opt %s -p "sw-pad-heads{multiple=0}" 2>&1 | filecheck %s --check-prefix=ZERO

// ZERO: multiple must be in 1..1024, not 0

!x = tensor<1x2x?x4xf32>
!wide = tensor<1x2x?x16xf32>

// The scale is that of the unpadded size: 1 / sqrt(4).
// CHECK-LABEL: @every_operand(
// CHECK-NEXT: %[[Q:.*]] = sw.pad %q : (tensor<1x2x?x4xf32>) -> tensor<1x2x?x16xf32>
// CHECK-NEXT: %[[K:.*]] = sw.pad %k
// CHECK-NEXT: %[[V:.*]] = sw.pad %v
// CHECK-NEXT: %[[WIDE:.*]] = sw.attention %[[Q]], %[[K]], %[[V]] {causal = "upper_left", scale = 5.000000e-01 : f64}
// CHECK-NEXT: %out = sw.slice %[[WIDE]] : (tensor<1x2x?x16xf32>) -> tensor<1x2x?x4xf32>
// PLANNED-LABEL: @every_operand(
// PLANNED-NEXT: %out = sw.attention %q, %k, %v {causal = "upper_left"}
func.func @every_operand(%q: !x, %k: !x, %v: !x) -> !x {
  %out = sw.attention %q, %k, %v {causal = "upper_left"} : (!x, !x, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @values_fit_already(
// CHECK-NEXT: %[[Q:.*]] = sw.pad %q
// CHECK-NEXT: %out = sw.attention %[[Q]], %[[Q]], %v {scale = 3.000000e+00 : f64, plan
// CHECK-NEXT: func.return %out
// PLANNED-LABEL: @values_fit_already(
// PLANNED-NEXT: sw.pad %q : (tensor<1x2x?x4xf32>) -> tensor<1x2x?x8xf32>
func.func @values_fit_already(%q: !x, %v: !wide) -> !wide {
  %out = sw.attention %q, %q, %v {scale = 3.0, plan = #sw.plan<fused = true, threads = 1, kernel = "head", pad = 8>} : (!x, !x, !wide) -> !wide
  func.return %out : !wide
}

// CHECK-LABEL: @a_cache_is_never_padded(
// CHECK-NEXT: %out = sw.cached_attention %q, %q, %q, %keys, %values, %offset :
func.func @a_cache_is_never_padded(%q: !x, %keys: memref<9x1x2x4xf32>, %values: memref<9x1x2x4xf32>, %offset: index) -> !x {
  %out = sw.cached_attention %q, %q, %q, %keys, %values, %offset : (!x, !x, !x, memref<9x1x2x4xf32>, memref<9x1x2x4xf32>, index) -> !x
  func.return %out : !x
}
