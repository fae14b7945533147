builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%q: tensor<2x8x33x17xf32>, %k: tensor<2x2x33x17xf32>, %v: tensor<2x2x33x17xf32>) -> tensor<2x8x33x17xf32> {
    %0 = sw.pad %q : (tensor<2x8x33x17xf32>) -> tensor<2x8x33x32xf32>
    %1 = sw.pad %k : (tensor<2x2x33x17xf32>) -> tensor<2x2x33x32xf32>
    %2 = sw.pad %v : (tensor<2x2x33x17xf32>) -> tensor<2x2x33x32xf32>
    %3 = sw.attention %0, %1, %2 {causal = "upper_left", plan = #sw.plan<fused = true, threads = 2, kernel = "queries", tile_rows = 24, block_rows = 24, block_columns = 96>, reason = "lowest estimate: 13.7 us, against 18.4 us fused on 1 thread and 40.8 us unfused on 2 threads", scale = 0.24253562503633297 : f64} : (tensor<2x8x33x32xf32>, tensor<2x2x33x32xf32>, tensor<2x2x33x32xf32>) -> tensor<2x8x33x32xf32>
    %out = sw.slice %3 : (tensor<2x8x33x32xf32>) -> tensor<2x8x33x17xf32>
    func.return %out : tensor<2x8x33x17xf32>
  }
}
