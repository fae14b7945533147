// RUN: shapewise-opt %s -p canonicalize | filecheck %s
// RUN: xdsl-opt %s -p canonicalize | filecheck %s

// CHECK-LABEL: @views_that_cancel(
// CHECK-NEXT: func.return %x
func.func @views_that_cancel(%x: tensor<4x6xf32>) -> tensor<4x6xf32> {
  %a = sw.transpose %x {permutation = array<i64: 1, 0>} : (tensor<4x6xf32>) -> tensor<6x4xf32>
  %b = sw.reshape %a : (tensor<6x4xf32>) -> tensor<24xf32>
  %c = sw.reshape %b : (tensor<24xf32>) -> tensor<6x4xf32>
  %d = sw.transpose %c {permutation = array<i64: 1, 0>} : (tensor<6x4xf32>) -> tensor<4x6xf32>
  %e = sw.slice %d : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %f = sw.broadcast %e : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %g = sw.pad %f : (tensor<4x6xf32>) -> tensor<4x6xf32>
  %h = sw.concat %g : (tensor<4x6xf32>) -> tensor<4x6xf32>
  func.return %h : tensor<4x6xf32>
}

// CHECK-LABEL: @slices(
// CHECK-NEXT: %b = sw.slice %x {offsets = array<i64: 14>, steps = array<i64: -4>} : (tensor<20xf32>) -> tensor<3xf32>
func.func @slices(%x: tensor<20xf32>) -> tensor<3xf32> {
  %a = sw.slice %x {offsets = array<i64: 2>, steps = array<i64: 2>} : (tensor<20xf32>) -> tensor<8xf32>
  %b = sw.slice %a {offsets = array<i64: -2>, steps = array<i64: -2>} : (tensor<8xf32>) -> tensor<3xf32>
  func.return %b : tensor<3xf32>
}

// CHECK-LABEL: @transposed_weights(
// CHECK-NEXT: %y = sw.matmul %x, %w {transpose_b}
func.func @transposed_weights(%x: tensor<?x6xf32>, %w: tensor<4x6xf32>) -> tensor<?x4xf32> {
  %t = sw.transpose %w {permutation = array<i64: 1, 0>} : (tensor<4x6xf32>) -> tensor<6x4xf32>
  %y = sw.matmul %x, %t : (tensor<?x6xf32>, tensor<6x4xf32>) -> tensor<?x4xf32>
  func.return %y : tensor<?x4xf32>
}

// CHECK-LABEL: @transposed_by_a_vector(
// CHECK-NEXT: %y = sw.matmul %v, %a :
func.func @transposed_by_a_vector(%a: tensor<?x6xf32>, %v: tensor<?xf32>) -> tensor<6xf32> {
  %t = sw.transpose %a {permutation = array<i64: 1, 0>} : (tensor<?x6xf32>) -> tensor<6x?xf32>
  %y = sw.matmul %t, %v : (tensor<6x?xf32>, tensor<?xf32>) -> tensor<6xf32>
  func.return %y : tensor<6xf32>
}

// CHECK-LABEL: @identities_and_casts(
// CHECK-NEXT: func.return %x
func.func @identities_and_casts(%x: tensor<?xf16>) -> tensor<?xf16> {
  %two = arith.constant 2.0 : f32
  %zero = arith.constant 0.0 : f32
  %one = sw.elementwise %two, %two {kind = "div"} : (f32, f32) -> tensor<f32>
  %a = sw.elementwise %x {kind = "cast"} : (tensor<?xf16>) -> tensor<?xf32>
  %b = sw.elementwise %one, %a {kind = "mul"} : (tensor<f32>, tensor<?xf32>) -> tensor<?xf32>
  %c = sw.elementwise %b, %zero {kind = "sub"} : (tensor<?xf32>, f32) -> tensor<?xf32>
  %d = sw.elementwise %c {kind = "neg"} : (tensor<?xf32>) -> tensor<?xf32>
  %e = sw.elementwise %d {kind = "neg"} : (tensor<?xf32>) -> tensor<?xf32>
  %f = sw.elementwise %e {kind = "cast"} : (tensor<?xf32>) -> tensor<?xf16>
  func.return %f : tensor<?xf16>
}

// Narrowing rounds, -0 + 0 is +0, and a float saturates where an integer wraps.
// CHECK-LABEL: @what_changes_a_bit_stays(
// CHECK-COUNT-5: sw.elementwise
func.func @what_changes_a_bit_stays(%x: tensor<4xf32>, %n: tensor<4xi16>) -> (tensor<4xf32>, tensor<4xi8>) {
  %zero = arith.constant 0.0 : f32
  %a = sw.elementwise %x {kind = "cast"} : (tensor<4xf32>) -> tensor<4xf16>
  %b = sw.elementwise %a {kind = "cast"} : (tensor<4xf16>) -> tensor<4xf32>
  %c = sw.elementwise %b, %zero {kind = "add"} : (tensor<4xf32>, f32) -> tensor<4xf32>
  %d = sw.elementwise %n {kind = "cast"} : (tensor<4xi16>) -> tensor<4xf32>
  %e = sw.elementwise %d {kind = "cast"} : (tensor<4xf32>) -> tensor<4xi8>
  func.return %c, %e : tensor<4xf32>, tensor<4xi8>
}

// CHECK-LABEL: @constants(
// CHECK-NEXT: %t = arith.constant dense<{{\[\[}}1, 3], [2, 4]]>
func.func @constants() -> tensor<2x2xi32> {
  %c = arith.constant dense<[[1, 2], [3, 4]]> : tensor<2x2xi32>
  %t = sw.transpose %c {permutation = array<i64: 1, 0>} : (tensor<2x2xi32>) -> tensor<2x2xi32>
  func.return %t : tensor<2x2xi32>
}
