// RUN: shapewise-opt %s -p sw-lower-to-loops | filecheck %s
// RUN: shapewise-opt %s -p sw-lower-to-loops | shapewise-opt -p sw-lower-to-loops | filecheck %s

builtin.module attributes {sw.target = "avx2"} {
  // Every index is born i32, even one that will overflow: widening is another pass's job.
  // CHECK-LABEL: @rows_far_apart(
  // CHECK-SAME: %a: memref<3x8xf32> {{.*}}sw.type = tensor<3x8xf32>{{.*}} attributes {sw.loops}
  // CHECK: %out = memref.alloc() : memref<3x8xf32>
  // CHECK: simd.parallel {{.*}}kernel = "elementwise"
  // CHECK: %[[STRIDE:.*]] = arith.constant 2000000000 : i32
  // CHECK: scf.for %[[ROW:[0-9]+]] = {{.*}} : i32
  // CHECK: %[[OFFSET:.*]] = arith.muli %[[ROW]], %[[STRIDE]] : i32
  // CHECK: simd.load %a[%[[OFFSET]]] : vector<8xf32>
  // CHECK: simd.add
  // CHECK: simd.store %out[
  // CHECK: func.return %out : memref<3x8xf32>
  func.func @rows_far_apart(%a: tensor<3x8xf32> {sw.strides = array<i64: 2000000000, 1>}, %b: tensor<8xf32>) -> tensor<3x8xf32> {
    %out = sw.elementwise %a, %b {kind = "add"} : (tensor<3x8xf32>, tensor<8xf32>) -> tensor<3x8xf32>
    func.return %out : tensor<3x8xf32>
  }

  // CHECK-LABEL: @dynamic_sizes_are_checked_first(
  // CHECK: simd.dim %a
  // CHECK: simd.check {{.*}}do not broadcast
  // CHECK: simd.parallel
  func.func @dynamic_sizes_are_checked_first(%a: tensor<?x8xf32>, %b: tensor<?x8xf32>) -> tensor<?x8xf32> {
    %out = sw.elementwise %a, %b {kind = "mul"} : (tensor<?x8xf32>, tensor<?x8xf32>) -> tensor<?x8xf32>
    func.return %out : tensor<?x8xf32>
  }

  // The kernel works on the padded copy, so it reads whole vectors and never a part of one.
  // CHECK-LABEL: @a_padded_head_is_read_whole(
  // CHECK: %padded = memref.alloc() : memref<1x1x1x8xf32>
  // CHECK: kernel = "attention"
  // CHECK-NOT: simd.gather %padded
  // CHECK: simd.load %padded[{{.*}}] : vector<8xf32>
  // CHECK-NOT: simd.gather %padded
  // CHECK: func.return {{.*}} : memref<1x1x1x5xf32>
  func.func @a_padded_head_is_read_whole(%q: tensor<1x1x1x5xf32>) -> tensor<1x1x1x5xf32> {
    %padded = sw.pad %q : (tensor<1x1x1x5xf32>) -> tensor<1x1x1x8xf32>
    %wide = sw.attention %padded, %padded, %padded {plan = #sw.plan<fused = true, threads = 1, kernel = "head", block_columns = 32, pad = 8>}
      : (tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>, tensor<1x1x1x8xf32>) -> tensor<1x1x1x8xf32>
    %out = sw.slice %wide : (tensor<1x1x1x8xf32>) -> tensor<1x1x1x5xf32>
    func.return %out : tensor<1x1x1x5xf32>
  }
}
