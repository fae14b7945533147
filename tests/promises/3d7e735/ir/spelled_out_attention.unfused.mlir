builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%q: tensor<1x12x512x64xf32>, %k: tensor<1x12x512x64xf32>, %v: tensor<1x12x512x64xf32>, %bias: tensor<1x12x512x512xf32>) -> tensor<1x12x512x64xf32> {
    %dots = sw.matmul %q, %k {transpose_b, plan = #sw.plan<fused = false, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<1x12x512x64xf32>, tensor<1x12x512x64xf32>) -> tensor<1x12x512x512xf32>
    %scale = arith.constant 1.250000e-01 : f32
    %scaled = sw.elementwise %dots, %scale {kind = "mul", plan = #sw.plan<fused = false, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<1x12x512x512xf32>, f32) -> tensor<1x12x512x512xf32>
    %scores = sw.elementwise %scaled, %bias {kind = "add", plan = #sw.plan<fused = false, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<1x12x512x512xf32>, tensor<1x12x512x512xf32>) -> tensor<1x12x512x512xf32>
    %weights = sw.softmax %scores {plan = #sw.plan<fused = false, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<1x12x512x512xf32>) -> tensor<1x12x512x512xf32>
    %out = sw.matmul %weights, %v {plan = #sw.plan<fused = false, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<1x12x512x512xf32>, tensor<1x12x512x64xf32>) -> tensor<1x12x512x64xf32>
    func.return %out : tensor<1x12x512x64xf32>
  }
}
