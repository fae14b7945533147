builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%q: tensor<1x12x512x64xf32>, %k: tensor<1x12x512x64xf32>, %v: tensor<1x12x512x64xf32>, %bias: tensor<1x12x512x512xf32>) -> tensor<1x12x512x64xf32> {
    %out = sw.attention %q, %k, %v mask(%bias : tensor<1x12x512x512xf32>) {scale = 1.250000e-01 : f64, plan = #sw.plan<fused = true, threads = 2, kernel = "queries", tile_rows = 24, block_rows = 24, block_columns = 96>, reason = "the fused policy's cheapest"} : (tensor<1x12x512x64xf32>, tensor<1x12x512x64xf32>, tensor<1x12x512x64xf32>) -> tensor<1x12x512x64xf32>
    func.return %out : tensor<1x12x512x64xf32>
  }
}
