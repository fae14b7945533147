// RUN: shapewise-opt %s --load %S/../../../examples/cheap_exp.py -p 'sw-pipeline{through=sw-lower-to-tiles},cheap-exp' | filecheck %s
// RUN: shapewise-opt %s -p 'sw-lower-to-tiles,sw-own-tile-passes{policy=%S/../../../examples/cheap_exp.py}' | filecheck %s

// The weights lose their exponential, and the factors that re-base the state keep theirs.
// CHECK-NOT: "exp"
// CHECK: tile.bitcast
// CHECK-NOT: "exp"
// CHECK: combine
// CHECK: {kind = "exp", softmax}
!heads = tensor<1x2x200x16xf32>
func.func @main(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %out = sw.attention %q, %k, %v {policy = "fused"} : (!heads, !heads, !heads) -> !heads
  func.return %out : !heads
}
