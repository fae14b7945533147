// RUN: shapewise-opt %s -p "sw-pipeline{policy=fused threads=2}" | shapewise-opt | filecheck %s --check-prefix=FUSED
// RUN: shapewise-opt %s -p "sw-pipeline{policy=unfused threads=1}" | shapewise-opt -p sw-pipeline | filecheck %s --check-prefix=UNFUSED

// One kernel, and the 5x7 scores never reach memory. So small a program keeps its i32 indices.
// FUSED: func.func @main(%q: memref<5x3xf32> {{.*}} attributes {sw.loops}
// FUSED-NOT: 5x7xf32
// FUSED: simd.parallel {{.*}}threads = 2
// FUSED-NOT: {{simd.parallel|5x7xf32|arith.muli .* : i64}}
// FUSED: func.return

// UNFUSED: %scores = memref.alloc() : memref<1x1x5x7xf32>
// UNFUSED: simd.parallel {{.*}}threads = 1
// UNFUSED: %weights = memref.alloc() : memref<1x1x5x7xf32>
// UNFUSED: simd.parallel {{.*}}kernel = "softmax", threads = 1
// UNFUSED: simd.parallel {{.*}}threads = 1
// UNFUSED: func.return
func.func @main(%q: tensor<5x3xf32>, %k: tensor<7x3xf32>, %v: tensor<7x3xf32>) -> tensor<5x3xf32> {
  %dots = sw.matmul %q, %k {transpose_b} : (tensor<5x3xf32>, tensor<7x3xf32>) -> tensor<5x7xf32>
  %weights = sw.softmax %dots : (tensor<5x7xf32>) -> tensor<5x7xf32>
  %out = sw.matmul %weights, %v : (tensor<5x7xf32>, tensor<7x3xf32>) -> tensor<5x3xf32>
  func.return %out : tensor<5x3xf32>
}
