// Recorded under the policy "default".
builtin.module {
  func.func @main(%q: tensor<1x2x?x8xf32> {sw.strides = array<i64: -1, -1, 8, 1>, sw.example = array<i64: 1, 2, 1, 8>}, %offset: tensor<i64>, %constant0: memref<16x1x2x8xf32>, %constant1: memref<16x1x2x8xf32>) -> tensor<1x2x?x8xf32> {
    %0 = sw.cached_attention %q, %q, %q, %constant0, %constant1, %offset : (tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, tensor<1x2x?x8xf32>, memref<16x1x2x8xf32>, memref<16x1x2x8xf32>, tensor<i64>) -> tensor<1x2x?x8xf32> loc("program.py":59:34)
    func.return %0 : tensor<1x2x?x8xf32> loc("program.py":59:1)
  } loc("program.py":59:1)
}
