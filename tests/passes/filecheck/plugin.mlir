// The stock xdsl-opt finds the dialect and the passes through the package's entry point.
// RUN: xdsl-opt %s -p "sw-plan{policy=unfused},sw-pad-heads{multiple=8},sw-decompose" | filecheck %s

// CHECK: %[[Q:.*]] = sw.pad %q
// CHECK-NEXT: %scores = sw.head_matmul %[[Q]], %[[Q]]
// CHECK-NEXT: %weights = sw.masked_softmax %scores {scale = 5.000000e-01 : f64
// CHECK-NEXT: sw.head_matmul %weights, %[[Q]]
// CHECK-NEXT: %out = sw.slice
func.func @main(%q: tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32> {
  %out = sw.attention %q, %q, %q : (tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>, tensor<1x2x3x4xf32>) -> tensor<1x2x3x4xf32>
  func.return %out : tensor<1x2x3x4xf32>
}
