builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%q: tensor<2x8x33x17xf32>, %k: tensor<2x2x33x17xf32>, %v: tensor<2x2x33x17xf32>) -> tensor<2x8x33x17xf32> {
    %out = sw.attention %q, %k, %v {causal = "upper_left", plan = #sw.plan<fused = true, threads = 2, kernel = "queries", tile_rows = 24, block_rows = 24, block_columns = 96>, reason = "lowest estimate: 13.7 us, against 18.4 us fused on 1 thread and 40.8 us unfused on 2 threads"} : (tensor<2x8x33x17xf32>, tensor<2x2x33x17xf32>, tensor<2x2x33x17xf32>) -> tensor<2x8x33x17xf32>
    func.return %out : tensor<2x8x33x17xf32>
  }
}
