// What each choice that the tiles show does to the loops.
// RUN: shapewise-opt %s -p sw-lower-to-loops | filecheck %s

!x = memref<4x64xf32>
!sums = !tile.of<column: 8, f32>
builtin.module attributes {sw.target = "avx2"} {
  // A hold is computed once, into scratch, and neighbours with the same loops share them.
  // CHECK-LABEL: @held(
  // CHECK: %root = memref.alloca() : memref<64xf32>
  // CHECK: simd.prefetch %x[
  // CHECK: simd.sqrt
  // CHECK: simd.store %root[
  // CHECK-NOT: simd.sqrt
  // CHECK: simd.store %out[
  func.func @held(%x: !x) -> !x attributes {sw.loops} {
    %out = memref.alloc() : !x
    tile.grid (%i) in 4 work 1 {
      %column = tile.range 0 to 64 : !tile.of<column: 64, i64>
      tile.prefetch %x[%i + 1, %column]
      %given = tile.load %x[%i, %column] : !tile.of<column: 64, f32>
      %lazy = sw.elementwise %given {kind = "sqrt"} : !tile.of<column: 64, f32>
      %root = tile.hold %lazy : !tile.of<column: 64, f32>
      %mirrored = tile.load %root[63 - %column] : !tile.of<column: 64, f32>
      tile.store %mirrored, %out[%i, %column]
    }
    func.return %out : !x
  }

  // Tasks that split a fold save their states, and a second kernel joins those by `combine`.
  // CHECK-LABEL: @split(
  // CHECK: %[[SAVED:[0-9]+]] = memref.alloc() : memref<2x8xf32>
  // CHECK: kernel = "sum"
  // CHECK: simd.store %[[SAVED]][
  // CHECK: kernel = "merge splits"
  // CHECK: simd.load %[[SAVED]][
  // CHECK: simd.add
  // CHECK: simd.store %out[
  func.func @split(%x: !x) -> memref<8xf32> attributes {sw.loops} {
    %out = memref.alloc() : memref<8xf32>
    tile.grid () work 1 attributes {kernel = "sum"} {
      %column = tile.range 0 to 8 : !tile.of<column: 8, i64>
      %zero = arith.constant 0.0 : f32
      %total = tile.fold (%row) from 0 to 4 init %zero splits 2 : !sums {
        %terms = tile.load %x[%row, %column] : !sums
        tile.yield %terms
      } combine (%a, %b) {
        %sum = sw.elementwise %a, %b {kind = "add"} : !sums
        tile.yield %sum
      }
      tile.store %total, %out[%column]
    }
    func.return %out : memref<8xf32>
  }

  // Interleaved points each have a state of their own, and share what is staged.
  // CHECK-LABEL: @interleaved(
  // CHECK: %total = memref.alloca() : memref<2x8xf32>
  // CHECK: %staged = memref.alloca() : memref<8xf32>
  // CHECK: scf.if
  // CHECK: simd.store %staged[
  func.func @interleaved(%x: !x) -> !x attributes {sw.loops} {
    %out = memref.alloc() : !x
    tile.grid (%i) in 4 work 1 attributes {interleave = 2} {
      %column = tile.range 0 to 8 : !tile.of<column: 8, i64>
      %first = tile.load %x[%i, %column] : !sums
      %total = tile.fold (%row, %before) from 0 to 4 init %first : !sums {
        %terms = tile.load %x[%row, %column] : !sums
        %staged = tile.hold %terms : !sums
        %after = sw.elementwise %before, %staged {kind = "mul"} : !sums
        tile.yield %after
      }
      tile.store %total, %out[%i, %column]
    }
    func.return %out : !x
  }
}
