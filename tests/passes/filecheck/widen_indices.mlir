// RUN: shapewise-opt %s -p sw-widen-indices | filecheck %s
// RUN: shapewise-opt %s -p sw-widen-indices | shapewise-opt -p sw-widen-indices | filecheck %s

// 42949 * 50000 is the last multiple that fits in i32.
// CHECK-LABEL: @last_row_that_fits(
// CHECK-NOT: i64
func.func @last_row_that_fits(%a: memref<42950x50000xf32>) attributes {sw.loops} {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %rows = arith.constant 42950 : i32
  %stride = arith.constant 50000 : i32
  scf.for %row = %zero to %rows step %one : i32 {
    %offset = arith.muli %row, %stride : i32
    %x = simd.load %a[%offset] : vector<8xf32>
    simd.store %a[%zero], %x
  }
  func.return
}

// The operands are widened, not the product. The counter stays narrow, and what uses the product is wide.
// CHECK-LABEL: @one_row_more(
// CHECK: %[[STRIDE:.*]] = arith.constant 50000 : i64
// CHECK: scf.for %row = {{.*}} : i32
// CHECK-NEXT: %[[ROW:.*]] = arith.extsi %row : i32 to i64
// CHECK-NEXT: %offset = arith.muli %[[ROW]], %[[STRIDE]] : i64
// CHECK-NEXT: %next = arith.addi %offset, %{{.*}} : i64
// CHECK-NEXT: simd.load %a[%next]
func.func @one_row_more(%a: memref<42951x50000xf32>) attributes {sw.loops} {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %rows = arith.constant 42951 : i32
  %stride = arith.constant 50000 : i32
  scf.for %row = %zero to %rows step %one : i32 {
    %offset = arith.muli %row, %stride : i32
    %next = arith.addi %offset, %one : i32
    %x = simd.load %a[%next] : vector<8xf32>
    simd.store %a[%zero], %x
  }
  func.return
}
