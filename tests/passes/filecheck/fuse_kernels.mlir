// RUN: shapewise-opt %s -p 'sw-fuse-kernels{policy=fused}' | shapewise-opt | filecheck %s
// RUN: shapewise-opt %s -p 'sw-fuse-kernels{policy=unfused}' | filecheck %s --check-prefix=UNFUSED
// RUN: shapewise run %s --policy fused --check
// RUN: shapewise run %s --policy fused --check --backend numpy
// RUN: shapewise run %s --policy unfused --check

// UNFUSED-NOT: sw.fusion

// A residual add and a norm are one chain, with two results.
// CHECK-LABEL: func.func @norm
// CHECK-NEXT:  %sum, %scaled = sw.fusion attributes {kinds = "chain", reason = "chain: chosen by policy fused"} {
// CHECK:       sw.reduce
// CHECK:       sw.yield
// CHECK-NEXT:  } : tensor<?x20xf32>, tensor<?x20xf32>
// CHECK-NEXT:  func.return %sum, %scaled
func.func @norm(%x: tensor<?x20xf32>, %r: tensor<20xf32>) -> (tensor<?x20xf32>, tensor<?x20xf32>) {
  %sum = sw.elementwise %x, %r {kind = "add"} : (tensor<?x20xf32>, tensor<20xf32>) -> tensor<?x20xf32>
  %square = sw.elementwise %sum, %sum {kind = "mul"} : (tensor<?x20xf32>, tensor<?x20xf32>) -> tensor<?x20xf32>
  %total = sw.reduce %square {kind = "sum"} : (tensor<?x20xf32>) -> tensor<?x1xf32>
  %length = sw.elementwise %total {kind = "sqrt"} : (tensor<?x1xf32>) -> tensor<?x1xf32>
  %scaled = sw.elementwise %sum, %length {kind = "div"} : (tensor<?x20xf32>, tensor<?x1xf32>) -> tensor<?x20xf32>
  func.return %sum, %scaled : tensor<?x20xf32>, tensor<?x20xf32>
}

// Two products of one input take the op before them and the ops after them.
// CHECK-LABEL: func.func @gated
// CHECK-NEXT:  sw.fusion attributes {kinds = "{{.*}}siblings{{.*}}epilogue, prologue"
// CHECK-COUNT-2: sw.matmul
// CHECK:       } : tensor<?x20xf32>
// CHECK-NEXT:  func.return
func.func @gated(%x: tensor<?x20xf32>, %gate: tensor<20x20xf32>, %up: tensor<20x20xf32>) -> tensor<?x20xf32> {
  %h = sw.elementwise %x {kind = "abs"} : (tensor<?x20xf32>) -> tensor<?x20xf32>
  %g = sw.matmul %h, %gate : (tensor<?x20xf32>, tensor<20x20xf32>) -> tensor<?x20xf32>
  %t = sw.elementwise %g {kind = "tanh"} : (tensor<?x20xf32>) -> tensor<?x20xf32>
  %u = sw.matmul %h, %up : (tensor<?x20xf32>, tensor<20x20xf32>) -> tensor<?x20xf32>
  %y = sw.elementwise %t, %u {kind = "mul"} : (tensor<?x20xf32>, tensor<?x20xf32>) -> tensor<?x20xf32>
  func.return %y : tensor<?x20xf32>
}

// The first and the last op are neighbours, but a sort runs between them, so the last gets a copy of the first.
// CHECK-LABEL: func.func @diamond
// CHECK-NEXT:  %e = sw.elementwise %x {kind = "sin"}
// CHECK-NEXT:  sw.argsort %e
// CHECK-NEXT:  sw.fusion attributes {kinds = "{{.*}}recompute
// CHECK-NEXT:  sw.elementwise %x {kind = "sin"}
func.func @diamond(%x: tensor<?x20xf32>, %w: tensor<20x20xf32>) -> tensor<?x20xf32> {
  %e = sw.elementwise %x {kind = "sin"} : (tensor<?x20xf32>) -> tensor<?x20xf32>
  %o = sw.argsort %e : (tensor<?x20xf32>) -> tensor<?x20xi64>
  %p = sw.elementwise %o {kind = "cast"} : (tensor<?x20xi64>) -> tensor<?x20xf32>
  %y = sw.elementwise %p, %e {kind = "mul"} : (tensor<?x20xf32>, tensor<?x20xf32>) -> tensor<?x20xf32>
  func.return %y : tensor<?x20xf32>
}

// A chain reaches through slices and a concat.
// CHECK-LABEL: func.func @rotate
// CHECK-NEXT:  sw.fusion
// CHECK:       sw.concat
// CHECK:       } : tensor<?x20xf32>
// CHECK-NEXT:  func.return
func.func @rotate(%x: tensor<?x20xf32>) -> tensor<?x20xf32> {
  %s = sw.softmax %x : (tensor<?x20xf32>) -> tensor<?x20xf32>
  %low = sw.slice %s : (tensor<?x20xf32>) -> tensor<?x9xf32>
  %high = sw.slice %s {offsets = array<i64: 0, 9>} : (tensor<?x20xf32>) -> tensor<?x11xf32>
  %minus = sw.elementwise %high {kind = "neg"} : (tensor<?x11xf32>) -> tensor<?x11xf32>
  %y = sw.concat %minus, %low {axis = 1} : (tensor<?x11xf32>, tensor<?x9xf32>) -> tensor<?x20xf32>
  func.return %y : tensor<?x20xf32>
}

func.func @main(%table: tensor<7x20xf32>, %ids: tensor<?xi64>, %r: tensor<20xf32>, %gate: tensor<20x20xf32>, %up: tensor<20x20xf32>)
    -> (tensor<?x20xf32>, tensor<?x20xf32>, tensor<?x20xf32>) {
  %x = sw.gather %table, %ids : (tensor<7x20xf32>, tensor<?xi64>) -> tensor<?x20xf32>
  %sum, %scaled = func.call @norm(%x, %r) : (tensor<?x20xf32>, tensor<20xf32>) -> (tensor<?x20xf32>, tensor<?x20xf32>)
  %once = func.call @gated(%scaled, %gate, %up) : (tensor<?x20xf32>, tensor<20x20xf32>, tensor<20x20xf32>) -> tensor<?x20xf32>
  %twice = func.call @gated(%once, %up, %gate) : (tensor<?x20xf32>, tensor<20x20xf32>, tensor<20x20xf32>) -> tensor<?x20xf32>
  %d = func.call @diamond(%sum, %gate) : (tensor<?x20xf32>, tensor<20x20xf32>) -> tensor<?x20xf32>
  %y = func.call @rotate(%sum) : (tensor<?x20xf32>) -> tensor<?x20xf32>
  func.return %twice, %d, %y : tensor<?x20xf32>, tensor<?x20xf32>, tensor<?x20xf32>
}
