builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%q: tensor<2x8x33x17xf32>, %k: tensor<2x2x33x17xf32>, %v: tensor<2x2x33x17xf32>) -> tensor<2x8x33x17xf32> {
    %out = sw.attention %q, %k, %v {causal = "upper_left", plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<2x8x33x17xf32>, tensor<2x2x33x17xf32>, tensor<2x2x33x17xf32>) -> tensor<2x8x33x17xf32>
    func.return %out : tensor<2x8x33x17xf32>
  }
}
