// RUN: shapewise-opt %s | shapewise-opt | filecheck %s
// RUN: shapewise-opt %s --print-op-generic | shapewise-opt -p canonicalize | filecheck %s
// RUN: shapewise-opt %s -p "sw-pipeline{through=sw-lower-to-tiles}" | shapewise-opt | filecheck %s --check-prefix=TILES

// A task has one of the 4 rows. The state is updated where it lies, and the fold has no combine.
// TILES: tile.grid (%{{.*}}) in 4
// TILES: tile.fold (%step, %state) from 0 to {{.*}} : !tile.of<inner: 8, f32>
// TILES: %next{{.*}} = tile.hold
// TILES-NEXT: tile.reduce %next
// TILES-NOT: combine

!state = tensor<4x8xf32>

// CHECK: %last, %sums = sw.scan %first, %xs, %decay {states = 1 : i64, inputs = 1 : i64}
// CHECK-SAME: -> (tensor<4x8xf32>, tensor<?x4x1xf32>) {
// CHECK-NEXT: ^bb0(%s: tensor<4x8xf32>, %x: tensor<4x8xf32>, %d: tensor<8xf32>):
// CHECK: sw.yield %next, %sum
func.func @main(%first: !state, %xs: tensor<?x4x8xf32>, %decay: tensor<8xf32>) -> (!state, tensor<?x4x1xf32>) {
  %last, %sums = sw.scan %first, %xs, %decay {states = 1, inputs = 1}
      : (!state, tensor<?x4x8xf32>, tensor<8xf32>) -> (!state, tensor<?x4x1xf32>) {
  ^bb0(%s: !state, %x: !state, %d: tensor<8xf32>):
    %kept = sw.elementwise %s, %d {kind = "mul"} : (!state, tensor<8xf32>) -> !state
    %next = sw.elementwise %kept, %x {kind = "add"} : (!state, !state) -> !state
    %sum = sw.reduce %next {kind = "sum"} : (!state) -> tensor<4x1xf32>
    sw.yield %next, %sum : !state, tensor<4x1xf32>
  }
  func.return %last, %sums : !state, tensor<?x4x1xf32>
}
