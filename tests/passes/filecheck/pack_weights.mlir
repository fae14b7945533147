// RUN: shapewise-opt %s -p sw-pack-weights | filecheck %s
// RUN: shapewise-opt %s -p sw-pack-weights,sw-pack-weights | shapewise-opt | filecheck %s

!x = tensor<?x8xf32>
!y = tensor<?x3xf32>

builtin.module attributes {sw.target = "avx2"} {
  // CHECK-LABEL: @packed_when_bound(
  // CHECK-SAME: %w: tensor<3x8xi4, #sw.panels<holds = "weights", width = 16, columns = 3, depth = 8, per_word = 8, group = 4>>
  // CHECK-SAME: %scales: tensor<3x2xf32, #sw.panels<holds = "factors",
  // CHECK-NEXT: %out = sw.qmatmul %x, %w, %scales
  func.func @packed_when_bound(%x: !x, %w: tensor<3x8xi4> {sw.constant}, %scales: tensor<3x2xf32> {sw.constant}) -> !y {
    %out = sw.qmatmul %x, %w, %scales {group_size = 4} : (!x, tensor<3x8xi4>, tensor<3x2xf32>) -> !y
    func.return %out : !y
  }

  // CHECK-LABEL: @one_pack_for_two_users(
  // CHECK-NEXT: %[[W:.*]] = sw.pack %w
  // CHECK-NEXT: %[[SCALES:.*]] = sw.pack %scales
  // CHECK-NEXT: %first = sw.qmatmul %x, %[[W]], %[[SCALES]]
  // CHECK-NEXT: %second = sw.qmatmul %x, %[[W]], %[[SCALES]]
  func.func @one_pack_for_two_users(%x: !x, %w: tensor<3x8xi8>, %scales: tensor<3x1xf32>) -> (!y, !y) {
    %first = sw.qmatmul %x, %w, %scales : (!x, tensor<3x8xi8>, tensor<3x1xf32>) -> !y
    %second = sw.qmatmul %x, %w, %scales : (!x, tensor<3x8xi8>, tensor<3x1xf32>) -> !y
    func.return %first, %second : !y, !y
  }

  // CHECK-LABEL: @stored_the_other_way(
  // CHECK-SAME: %w: tensor<3x8xf32, #sw.panels<holds = "weights", width = 16, columns = 3, depth = 8>> {{.*}}sw.transposed
  // CHECK-NEXT: %out = sw.matmul %x, %w {transpose_b}
  func.func @stored_the_other_way(%x: !x, %w: tensor<8x3xf32> {sw.constant}) -> !y {
    %out = sw.matmul %x, %w : (!x, tensor<8x3xf32>) -> !y
    func.return %out : !y
  }

  // CHECK-LABEL: @also_used_unpacked(
  // CHECK-SAME: %w: tensor<8x3xf32> {
  // CHECK-NEXT: %[[ROWS:.*]] = sw.transpose %w {permutation = array<i64: 1, 0>}
  // CHECK-NEXT: %[[W:.*]] = sw.pack %[[ROWS]]
  // CHECK-NEXT: %out = sw.matmul %x, %[[W]] {transpose_b}
  // CHECK-NEXT: func.return %out, %w
  func.func @also_used_unpacked(%x: !x, %w: tensor<8x3xf32> {sw.constant}) -> (!y, tensor<8x3xf32>) {
    %out = sw.matmul %x, %w : (!x, tensor<8x3xf32>) -> !y
    func.return %out, %w : !y, tensor<8x3xf32>
  }

  // CHECK-LABEL: @only_a_constant_b(
  // CHECK-NEXT: %ones = arith.constant
  // CHECK-NEXT: %hidden = sw.matmul %x, %w :
  // CHECK-NEXT: %[[ONES:.*]] = sw.pack %ones
  // CHECK-NEXT: %out = sw.matmul %hidden, %[[ONES]] {transpose_b}
  func.func @only_a_constant_b(%x: !x, %w: tensor<8x8xf32>) -> !y {
    %ones = arith.constant dense<1.0> : tensor<3x8xf32>
    %hidden = sw.matmul %x, %w : (!x, tensor<8x8xf32>) -> !x
    %out = sw.matmul %hidden, %ones {transpose_b} : (!x, tensor<3x8xf32>) -> !y
    func.return %out : !y
  }

  // CHECK-LABEL: @experts(
  // CHECK-SAME: %w: tensor<2x3x8xf16, #sw.panels<
  // CHECK-NEXT: %out = sw.grouped_matmul %x, %w group_ids
  func.func @experts(%x: !x, %w: tensor<2x3x8xf16> {sw.constant}, %ids: tensor<?xi32>) -> !y {
    %out = sw.grouped_matmul %x, %w group_ids(%ids : tensor<?xi32>) : (!x, tensor<2x3x8xf16>) -> !y
    func.return %out : !y
  }
}
