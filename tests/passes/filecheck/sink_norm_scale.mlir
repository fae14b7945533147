// RUN: shapewise-opt %s --load %S/../../../examples/sink_norm_scale.py -p sink-norm-scale | filecheck %s
// RUN: shapewise-opt %s -p 'sw-own-passes{policy=%S/../../../examples/sink_norm_scale.py}' | filecheck %s

!x = tensor<?x8xf32>
!row = tensor<?x1xf32>
!w = tensor<8x4xf32>
!y = tensor<?x4xf32>

// Both products read one unscaled input, and the bias is added after the scale.
// CHECK: %rms = sw.elementwise
// CHECK-NEXT: %[[GAINED:.*]] = sw.elementwise %x, %gain {kind = "mul"}
// CHECK-NEXT: %[[A:.*]] = sw.matmul %[[GAINED]], %w :
// CHECK-NEXT: %a = sw.elementwise %[[A]], %rms {kind = "div"}
// CHECK-NEXT: %[[B:.*]] = sw.matmul %[[GAINED]], %v :
// CHECK-NEXT: %[[SCALED:.*]] = sw.elementwise %[[B]], %rms {kind = "div"}
// CHECK-NEXT: %b = sw.elementwise %[[SCALED]], %bias {kind = "add"}
// CHECK-NEXT: func.return %a, %b
func.func @main(%x: !x, %gain: tensor<8xf32>, %w: !w, %v: !w, %bias: tensor<4xf32>) -> (!y, !y) {
  %squares = sw.elementwise %x, %x {kind = "mul"} : (!x, !x) -> !x
  %sum = sw.reduce %squares {kind = "sum"} : (!x) -> !row
  %rms = sw.elementwise %sum {kind = "sqrt"} : (!row) -> !row
  %scaled = sw.elementwise %x, %rms {kind = "div"} : (!x, !row) -> !x
  %normed = sw.elementwise %scaled, %gain {kind = "mul"} : (!x, tensor<8xf32>) -> !x
  %a = sw.matmul %normed, %w : (!x, !w) -> !y
  %b = sw.matmul %normed, %v bias(%bias : tensor<4xf32>) : (!x, !w) -> !y
  func.return %a, %b : !y, !y
}
