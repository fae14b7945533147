// RUN: shapewise-opt %s -p sw-lower-to-loops | filecheck %s --check-prefix=BEFORE
// RUN: shapewise-opt %s -p sw-lower-to-loops,sw-widen-indices | filecheck %s

// Nothing bounds a dynamic row count.
// BEFORE: simd.dim %a{{.*}} : i32
// BEFORE-NOT: arith.muli {{.*}} : i64
// CHECK: simd.dim %a{{.*}} : i64
// CHECK: arith.muli {{.*}} : i64
func.func @main(%a: tensor<?x32xf32>, %b: tensor<32xf32>) -> tensor<?x32xf32> {
  %out = sw.elementwise %a, %b {kind = "add"} : (tensor<?x32xf32>, tensor<32xf32>) -> tensor<?x32xf32>
  func.return %out : tensor<?x32xf32>
}
