// RUN: shapewise-opt %s -p sw-fuse | filecheck %s
// RUN: shapewise-opt %s -p sw-fuse,sw-fuse | shapewise-opt | filecheck %s

// Only the plan of a group's last op counts, so the others carry none here.
#fused = #sw.plan<fused = true, threads = 2, kernel = "queries">
#unfused = #sw.plan<fused = false, threads = 1, kernel = "direct">
!x = tensor<2x4x6x8xf32>
!scores = tensor<2x4x6x6xf32>

// CHECK-LABEL: @scaled_and_masked(
// CHECK-NEXT: %out = sw.attention %q, %k, %v mask(%mask : tensor<6x6xf32>) {scale = 1.250000e-01 : f64, plan = #sw.plan<fused = true, threads = 2, kernel = "queries">, reason = "asked"}
// CHECK-NEXT: func.return %out
func.func @scaled_and_masked(%q: !x, %k: !x, %v: !x, %mask: tensor<6x6xf32>) -> !x {
  %half = arith.constant 0.5 : f32
  %four = arith.constant dense<4.0> : tensor<1xf32>
  %dots = sw.matmul %q, %k {transpose_b} : (!x, !x) -> !scores
  %halved = sw.elementwise %half, %dots {kind = "mul"} : (f32, !scores) -> !scores
  %scaled = sw.elementwise %halved, %four {kind = "div"} : (!scores, tensor<1xf32>) -> !scores
  %masked = sw.elementwise %mask, %scaled {kind = "add"} : (tensor<6x6xf32>, !scores) -> !scores
  %weights = sw.softmax %masked : (!scores) -> !scores
  %out = sw.matmul %weights, %v {plan = #fused, reason = "asked"} : (!scores, !x) -> !x
  func.return %out : !x
}

// With no scale written, the scale is 1 and not attention's default.
// CHECK-LABEL: @transposed_keys_and_bias(
// CHECK-NEXT: %out = sw.attention %q, %k, %v mask(%mask : tensor<6xf32>) {scale = 1.000000e+00 : f64,
// CHECK-NEXT: func.return %out
func.func @transposed_keys_and_bias(%q: !x, %k: !x, %v: !x, %mask: tensor<6xf32>) -> !x {
  %kt = sw.transpose %k {permutation = array<i64: 0, 1, 3, 2>} : (!x) -> tensor<2x4x8x6xf32>
  %dots = sw.matmul %q, %kt bias(%mask : tensor<6xf32>) : (!x, tensor<2x4x8x6xf32>) -> !scores
  %weights = sw.softmax %dots : (!scores) -> !scores
  %out = sw.matmul %weights, %v {plan = #fused} : (!scores, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @rank_3(
// CHECK-NEXT: %[[Q:.*]] = sw.reshape %q : (tensor<3x?x8xf32>) -> tensor<3x1x?x8xf32>
// CHECK-NEXT: sw.transpose %kt {permutation = array<i64: 0, 2, 1>}
// CHECK-NEXT: %[[K:.*]] = sw.reshape {{.*}} -> tensor<3x1x5x8xf32>
// CHECK-NEXT: %[[V:.*]] = sw.reshape %v {{.*}} -> tensor<3x1x5x2xf32>
// CHECK-NEXT: %[[MASK:.*]] = sw.reshape %mask {{.*}} -> tensor<3x1x1x5xf32>
// CHECK-NEXT: sw.attention %[[Q]], %[[K]], %[[V]] mask(%[[MASK]] :
// CHECK-NEXT: %out = sw.reshape {{.*}} : (tensor<3x1x?x2xf32>) -> tensor<3x?x2xf32>
func.func @rank_3(%q: tensor<3x?x8xf32>, %kt: tensor<3x8x5xf32>, %v: tensor<3x5x2xf32>, %mask: tensor<3x1x5xf32>) -> tensor<3x?x2xf32> {
  %dots = sw.matmul %q, %kt bias(%mask : tensor<3x1x5xf32>) : (tensor<3x?x8xf32>, tensor<3x8x5xf32>) -> tensor<3x?x5xf32>
  %weights = sw.softmax %dots : (tensor<3x?x5xf32>) -> tensor<3x?x5xf32>
  %out = sw.matmul %weights, %v {plan = #fused} : (tensor<3x?x5xf32>, tensor<3x5x2xf32>) -> tensor<3x?x2xf32>
  func.return %out : tensor<3x?x2xf32>
}

// CHECK-LABEL: @shared_keys_make_heads(
// CHECK: sw.attention {{.*}} : (tensor<1x3x6x8xf32>, tensor<1x1x5x8xf32>, tensor<1x1x5x8xf32>) -> tensor<1x3x6x8xf32>
func.func @shared_keys_make_heads(%q: tensor<3x6x8xf32>, %k: tensor<5x8xf32>) -> tensor<3x6x8xf32> {
  %dots = sw.matmul %q, %k {transpose_b} : (tensor<3x6x8xf32>, tensor<5x8xf32>) -> tensor<3x6x5xf32>
  %weights = sw.softmax %dots : (tensor<3x6x5xf32>) -> tensor<3x6x5xf32>
  %out = sw.matmul %weights, %k {plan = #fused} : (tensor<3x6x5xf32>, tensor<5x8xf32>) -> tensor<3x6x8xf32>
  func.return %out : tensor<3x6x8xf32>
}

// CHECK-LABEL: @planned_apart_or_not_at_all(
// CHECK-NOT: sw.attention
func.func @planned_apart_or_not_at_all(%q: !x, %k: !x, %v: !x) -> !x {
  %dots = sw.matmul %q, %k {transpose_b} : (!x, !x) -> !scores
  %weights = sw.softmax %dots : (!scores) -> !scores
  %mixed = sw.matmul %weights, %v {plan = #unfused} : (!scores, !x) -> !x
  %again = sw.matmul %mixed, %k {transpose_b} : (!x, !x) -> !scores
  %shares = sw.softmax %again : (!scores) -> !scores
  %out = sw.matmul %shares, %v : (!scores, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @softmax_with_a_second_user(
// CHECK-NOT: sw.attention
func.func @softmax_with_a_second_user(%q: !x, %k: !x, %v: !x) -> (!x, !scores) {
  %dots = sw.matmul %q, %k {transpose_b} : (!x, !x) -> !scores
  %weights = sw.softmax %dots : (!scores) -> !scores
  %out = sw.matmul %weights, %v {plan = #fused} : (!scores, !x) -> !x
  func.return %out, %weights : !x, !scores
}
