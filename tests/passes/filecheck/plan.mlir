// RUN: shapewise-opt %s -p "sw-plan{policy=fused threads=2 target=avx2}" | filecheck %s --check-prefixes=CHECK,FUSED
// RUN: shapewise-opt %s -p "sw-plan{policy=unfused threads=1 target=avx2}" | filecheck %s --check-prefixes=CHECK,UNFUSED
// A plan in the IR is kept, so planning again with another policy changes nothing.
// RUN: shapewise-opt %s -p "sw-plan{policy=fused threads=2 target=avx2}" | shapewise-opt -p "sw-plan{policy=unfused}" | filecheck %s --check-prefixes=CHECK,FUSED
// RUN: not shapewise-opt %s -p "sw-plan{policy=fussed}" 2>&1 | filecheck %s --check-prefix=MISSPELT

// CHECK: builtin.module attributes {sw.target = "avx2"}
// MISSPELT: unknown policy 'fussed'; did you mean 'fused'?

!x = tensor<1x2x16x8xf32>

// CHECK-LABEL: @one_op(
// FUSED-NEXT: sw.attention {{.*}}plan = #sw.plan<fused = true, threads = 2, {{.*}}reason = "{{.+}}"
// UNFUSED-NEXT: sw.attention {{.*}}plan = #sw.plan<fused = false, threads = 1, {{.*}}reason = "{{.+}}"
func.func @one_op(%q: !x) -> !x {
  %out = sw.attention %q, %q, %q : (!x, !x, !x) -> !x
  func.return %out : !x
}

// CHECK-LABEL: @attributes_override_the_policy(
// CHECK-NEXT: %named = {{.*}}plan = #sw.plan<fused = false, {{.*}}policy attribute
// CHECK-NEXT: %partial = {{.*}}plan = #sw.plan<fused = true, threads = 3, kernel = {{.*}}plan attribute
// CHECK-NEXT: %whole = {{.*}}plan = #sw.plan<fused = false, threads = 1, kernel = "direct", tile_rows = 2>
func.func @attributes_override_the_policy(%q: !x) -> !x {
  %named = sw.attention %q, %q, %q {policy = "unfused"} : (!x, !x, !x) -> !x
  %partial = sw.attention %named, %q, %q {plan = #sw.plan<fused = true, threads = 3>} : (!x, !x, !x) -> !x
  %whole = sw.attention %partial, %q, %q {plan = #sw.plan<fused = false, threads = 1, kernel = "direct", tile_rows = 2>} : (!x, !x, !x) -> !x
  func.return %whole : !x
}
