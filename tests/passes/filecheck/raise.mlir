// RUN: shapewise-opt %s -p sw-raise | filecheck %s
// RUN: shapewise-opt %s -p sw-raise,sw-fuse | shapewise-opt | filecheck %s

#fused = #sw.plan<fused = true, threads = 2, kernel = "queries">
!x = tensor<2x4x6x8xf32>
!scores = tensor<2x4x6x6xf32>

// CHECK-LABEL: @scaled_and_masked(
// CHECK-NEXT: %out = sw.attention %q, %k, %v mask(%mask : tensor<6x6xf32>) {scale = 1.250000e-01 : f64, spelled = "softmax", plan = #sw.plan<fused = true, threads = 2, kernel = "queries">, reason = "asked"}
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
// CHECK-NEXT: %out = sw.attention %q, %k, %v mask(%mask : tensor<6xf32>) {scale = 1.000000e+00 : f64, spelled = "softmax"
// CHECK-NEXT: func.return %out
func.func @transposed_keys_and_bias(%q: !x, %k: !x, %v: !x, %mask: tensor<6xf32>) -> !x {
  %kt = sw.transpose %k {permutation = array<i64: 0, 1, 3, 2>} : (!x) -> tensor<2x4x8x6xf32>
  %dots = sw.matmul %q, %kt bias(%mask : tensor<6xf32>) : (!x, tensor<2x4x8x6xf32>) -> !scores
  %weights = sw.softmax %dots : (!scores) -> !scores
  %out = sw.matmul %weights, %v : (!scores, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @rank_3(
// CHECK-NEXT: sw.transpose %kt {permutation = array<i64: 0, 2, 1>}
// CHECK-NEXT: %[[Q:.*]] = sw.reshape %q : (tensor<3x?x8xf32>) -> tensor<3x1x?x8xf32>
// CHECK-NEXT: %[[K:.*]] = sw.reshape {{.*}} -> tensor<3x1x5x8xf32>
// CHECK-NEXT: %[[V:.*]] = sw.reshape %v {{.*}} -> tensor<3x1x5x2xf32>
// CHECK-NEXT: %[[MASK:.*]] = sw.reshape %mask {{.*}} -> tensor<3x1x1x5xf32>
// CHECK-NEXT: sw.attention %[[Q]], %[[K]], %[[V]] mask(%[[MASK]] :
// CHECK-NEXT: %out = sw.reshape {{.*}} : (tensor<3x1x?x2xf32>) -> tensor<3x?x2xf32>
func.func @rank_3(%q: tensor<3x?x8xf32>, %kt: tensor<3x8x5xf32>, %v: tensor<3x5x2xf32>, %mask: tensor<3x1x5xf32>) -> tensor<3x?x2xf32> {
  %dots = sw.matmul %q, %kt bias(%mask : tensor<3x1x5xf32>) : (tensor<3x?x8xf32>, tensor<3x8x5xf32>) -> tensor<3x?x5xf32>
  %weights = sw.softmax %dots : (tensor<3x?x5xf32>) -> tensor<3x?x5xf32>
  %out = sw.matmul %weights, %v : (tensor<3x?x5xf32>, tensor<3x5x2xf32>) -> tensor<3x?x2xf32>
  func.return %out : tensor<3x?x2xf32>
}

// CHECK-LABEL: @shared_keys_make_heads(
// CHECK: sw.attention {{.*}} : (tensor<1x3x6x8xf32>, tensor<1x1x5x8xf32>, tensor<1x1x5x8xf32>) -> tensor<1x3x6x8xf32>
func.func @shared_keys_make_heads(%q: tensor<3x6x8xf32>, %k: tensor<5x8xf32>) -> tensor<3x6x8xf32> {
  %dots = sw.matmul %q, %k {transpose_b} : (tensor<3x6x8xf32>, tensor<5x8xf32>) -> tensor<3x6x5xf32>
  %weights = sw.softmax %dots : (tensor<3x6x5xf32>) -> tensor<3x6x5xf32>
  %out = sw.matmul %weights, %k : (tensor<3x6x5xf32>, tensor<5x8xf32>) -> tensor<3x6x8xf32>
  func.return %out : tensor<3x6x8xf32>
}

// The softmax is spelled out, and so are a softcap and a select. The policy of any op carries over.
// CHECK-LABEL: @capped_and_selected(
// CHECK-NEXT: %out = sw.attention %q, %k, %v mask(%shown : tensor<6x6xi1>) {scale = 1.000000e+00 : f64, softcap = 4.000000e+00 : f64, spelled = "plain", policy = "unfused"}
// CHECK-NEXT: func.return %out
func.func @capped_and_selected(%q: !x, %k: !x, %v: !x, %shown: tensor<6x6xi1>) -> !x {
  %cap = arith.constant 4.0 : f32
  %hidden = arith.constant dense<0xFF800000> : tensor<f32>
  %dots = sw.matmul %q, %k {transpose_b} : (!x, !x) -> !scores
  %small = sw.elementwise %dots, %cap {kind = "div"} : (!scores, f32) -> !scores
  %bent = sw.elementwise %small {kind = "tanh"} : (!scores) -> !scores
  %capped = sw.elementwise %bent, %cap {kind = "mul"} : (!scores, f32) -> !scores
  %scores = sw.elementwise %shown, %capped, %hidden {kind = "where"} : (tensor<6x6xi1>, !scores, tensor<f32>) -> !scores
  %top = sw.reduce %scores {kind = "max"} : (!scores) -> tensor<2x4x6x1xf32>
  %below = sw.elementwise %scores, %top {kind = "sub"} : (!scores, tensor<2x4x6x1xf32>) -> !scores
  %exp = sw.elementwise %below {kind = "exp", policy = "unfused"} : (!scores) -> !scores
  %total = sw.reduce %exp {kind = "sum"} : (!scores) -> tensor<2x4x6x1xf32>
  %weights = sw.elementwise %exp, %total {kind = "div"} : (!scores, tensor<2x4x6x1xf32>) -> !scores
  %out = sw.matmul %weights, %v : (!scores, !x) -> !x
  func.return %out : !x
}

// Other work on the scores becomes mods. A scalar argument becomes a tensor on the way.
// CHECK-LABEL: @scaled_at_the_call(
// CHECK: sw.attention %q, %k, %v, %{{.*}} mods {
// CHECK-NEXT: ^bb0(%[[SCORE:.*]]: tensor<f32>, %[[SCALE:.*]]: tensor<f32>):
// CHECK-NEXT: sw.elementwise %[[SCORE]], %[[SCALE]] {kind = "mul"}
// CHECK-NEXT: sw.yield
func.func @scaled_at_the_call(%q: !x, %k: !x, %v: !x, %scale: f32) -> !x {
  %dots = sw.matmul %q, %k {transpose_b} : (!x, !x) -> !scores
  %scaled = sw.elementwise %dots, %scale {kind = "mul"} : (!scores, f32) -> !scores
  %weights = sw.softmax %scaled : (!scores) -> !scores
  %out = sw.matmul %weights, %v : (!scores, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @dequantized(
// CHECK-NEXT: %y = sw.qmatmul %x, %w, %scales : (tensor<3x8xf32>, tensor<5x8xi8>, tensor<5x1xf32>)
// CHECK-NEXT: func.return %y
func.func @dequantized(%x: tensor<3x8xf32>, %w: tensor<5x8xi8>, %scales: tensor<5x1xf32>) -> tensor<3x5xf32> {
  %codes = sw.elementwise %w {kind = "cast"} : (tensor<5x8xi8>) -> tensor<5x8xf32>
  %weights = sw.elementwise %codes, %scales {kind = "mul"} : (tensor<5x8xf32>, tensor<5x1xf32>) -> tensor<5x8xf32>
  %y = sw.matmul %x, %weights {transpose_b} : (tensor<3x8xf32>, tensor<5x8xf32>) -> tensor<3x5xf32>
  func.return %y : tensor<3x5xf32>
}

// CHECK-LABEL: @softmax_with_a_second_user(
// CHECK-NOT: sw.attention
func.func @softmax_with_a_second_user(%q: !x, %k: !x, %v: !x) -> (!x, !scores) {
  %dots = sw.matmul %q, %k {transpose_b} : (!x, !x) -> !scores
  %weights = sw.softmax %dots : (!scores) -> !scores
  %out = sw.matmul %weights, %v : (!scores, !x) -> !x
  func.return %out, %weights : !x, !scores
}
