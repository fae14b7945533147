// RUN: shapewise-opt %s -p sw-fuse | filecheck %s
// RUN: shapewise-opt %s -p sw-fuse,sw-fuse | shapewise-opt | filecheck %s

#fused = #sw.plan<fused = true, threads = 1, kernel = "direct">
!x = tensor<?x8xf32>
!w = tensor<8x8xf32>
!row = tensor<8xf32>

// CHECK-LABEL: @two_layers(
// CHECK-NEXT: %hidden = sw.matmul %x, %w bias(%b : tensor<8xf32>) {transpose_b, plan = #sw.plan<fused = true
// CHECK-NEXT: %out = sw.qmatmul %hidden, %q, %scales zero_points(%zeros : tensor<8x2xi8>) bias(%b : tensor<8xf32>) {group_size = 4 : i64, plan
// CHECK-NEXT: func.return %out
func.func @two_layers(%x: !x, %w: !w, %b: !row, %q: tensor<8x8xi8>, %scales: tensor<8x2xf32>, %zeros: tensor<8x2xi8>) -> !x {
  %first = sw.matmul %x, %w {transpose_b} : (!x, !w) -> !x
  %hidden = sw.elementwise %first, %b {kind = "add", plan = #fused} : (!x, !row) -> !x
  %second = sw.qmatmul %hidden, %q, %scales zero_points(%zeros : tensor<8x2xi8>) {group_size = 4} : (!x, tensor<8x8xi8>, tensor<8x2xf32>) -> !x
  %out = sw.elementwise %b, %second {kind = "add", plan = #fused} : (!row, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @sum_of_two_products(
// CHECK-NEXT: %right = sw.matmul %b, %a :
// CHECK-NEXT: %out = sw.matmul %a, %b bias(%right :
func.func @sum_of_two_products(%a: !w, %b: !w) -> !w {
  %left = sw.matmul %a, %b : (!w, !w) -> !w
  %right = sw.matmul %b, %a : (!w, !w) -> !w
  %out = sw.elementwise %left, %right {kind = "add", plan = #fused} : (!w, !w) -> !w
  func.return %out : !w
}

// CHECK-LABEL: @addend_larger_than_the_product(
// CHECK-NOT: bias(
func.func @addend_larger_than_the_product(%x: !row, %w: !w) -> !w {
  %product = sw.matmul %x, %w : (!row, !w) -> !row
  %out = sw.elementwise %product, %w {kind = "add", plan = #fused} : (!row, !w) -> !w
  func.return %out : !w
}
