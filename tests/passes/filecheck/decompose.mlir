// RUN: shapewise-opt %s -p sw-decompose | filecheck %s
// RUN: shapewise-opt %s -p sw-decompose,sw-decompose | shapewise-opt | filecheck %s

#fused = #sw.plan<fused = true, threads = 1, kernel = "queries">
#unfused = #sw.plan<fused = false, threads = 2, kernel = "direct">
!q = tensor<?x4x6x16xf16>
!kv = tensor<?x2x?x16xf16>

builtin.module attributes {sw.target = "avx2"} {
  // CHECK-LABEL: @attention(
  // CHECK-NEXT: %scores = sw.head_matmul %q, %k kv_lengths(%lengths : tensor<?xi32>) {transpose_b, plan = #sw.plan<fused = false, threads = 2, kernel = "direct">, reason = "small"} {{.*}} -> tensor<?x4x6x?xf32>
  // CHECK-NEXT: %weights = sw.masked_softmax %scores mask(%mask : tensor<?xi1>) kv_lengths(%lengths : tensor<?xi32>)
  // CHECK-SAME: {scale = 2.500000e-01 : f64, causal = "lower_right", window = array<i64: 3, 0>, softcap = 3.000000e+01 : f64, plan = #sw.plan<fused = false
  // CHECK-NEXT: %out = sw.head_matmul %weights, %v kv_lengths(%lengths : tensor<?xi32>) {plan = #sw.plan<fused = false{{.*}} -> tensor<?x4x6x16xf16>
  // CHECK-NEXT: func.return %out
  func.func @attention(%q: !q, %k: !kv, %v: !kv, %mask: tensor<?xi1>, %lengths: tensor<?xi32>) -> !q {
    %out = sw.attention %q, %k, %v mask(%mask : tensor<?xi1>) kv_lengths(%lengths : tensor<?xi32>)
      {causal = "lower_right", window = array<i64: 3, 0>, softcap = 30.0, plan = #unfused, reason = "small"} : (!q, !kv, !kv) -> !q
    func.return %out : !q
  }

  // CHECK-LABEL: @qmatmul(
  // CHECK-NEXT: %dequantized = sw.dequantize %w, %scales zero_points(%zeros : tensor<5x2xui4>) {group_size = 32 : i64, plan
  // CHECK-SAME: -> tensor<5x48xf32, #sw.panels<holds = "weights", width = 16, columns = 5, depth = 48>>
  // CHECK-NEXT: %out = sw.matmul %x, %dequantized bias(%bias : tensor<5xf32>) {transpose_b, plan = #sw.plan<fused = false
  func.func @qmatmul(%x: tensor<?x48xf16>, %w: tensor<5x48xui4>, %scales: tensor<5x2xf32>, %zeros: tensor<5x2xui4>, %bias: tensor<5xf32>) -> tensor<?x5xf16> {
    %out = sw.qmatmul %x, %w, %scales zero_points(%zeros : tensor<5x2xui4>) bias(%bias : tensor<5xf32>) {group_size = 32, plan = #unfused}
      : (tensor<?x48xf16>, tensor<5x48xui4>, tensor<5x2xf32>) -> tensor<?x5xf16>
    func.return %out : tensor<?x5xf16>
  }

  // CHECK-LABEL: @fused_or_unplanned(
  // CHECK-NEXT: %once = sw.attention
  // CHECK-NEXT: %twice = sw.attention
  func.func @fused_or_unplanned(%q: !q, %k: !kv, %v: !kv) -> !q {
    %once = sw.attention %q, %k, %v {plan = #fused} : (!q, !kv, !kv) -> !q
    %twice = sw.attention %once, %k, %v : (!q, !kv, !kv) -> !q
    func.return %twice : !q
  }
}
