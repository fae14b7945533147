builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%q: tensor<4x8x1x20xf32>, %k: tensor<4x2x1x20xf32>, %v: tensor<4x2x1x20xf32>, %keys: memref<64x4x2x20xf32>, %values: memref<64x4x2x20xf32>, %offset: index, %mask: tensor<4x1x1x?xf32>, %beams: tensor<64x4xi64>) -> tensor<4x8x1x20xf32> {
    %out = sw.cached_attention %q, %k, %v, %keys, %values, %offset mask(%mask : tensor<4x1x1x?xf32>) beams(%beams : tensor<64x4xi64>) {plan = #sw.plan<fused = true, threads = 1, kernel = "head", tile_rows = 4, block_rows = 4, block_columns = 56, pad = 8>, reason = "lowest estimate: 3.9 us, against 3.9 us fused on 2 threads"} : (tensor<4x8x1x20xf32>, tensor<4x2x1x20xf32>, tensor<4x2x1x20xf32>, memref<64x4x2x20xf32>, memref<64x4x2x20xf32>, index) -> tensor<4x8x1x20xf32>
    func.return %out : tensor<4x8x1x20xf32>
  }
}
