builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<24x64xf32>, %w: tensor<64x48xf32>, %u: tensor<64x48xf32>, %b: tensor<48xf32>) -> tensor<24x48xf32> {
    %y = sw.fusion attributes {kinds = "chain, siblings, epilogue, prologue", reason = "chain: chosen by policy fused; siblings: chosen by policy fused; epilogue: chosen by policy fused; prologue: chosen by policy fused"} {
      %squares = sw.elementwise %x, %x {kind = "mul", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<24x64xf32>, tensor<24x64xf32>) -> tensor<24x64xf32>
      %sum = sw.reduce %squares {kind = "sum", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<24x64xf32>) -> tensor<24x1xf32>
      %norm = sw.elementwise %sum {kind = "sqrt", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<24x1xf32>) -> tensor<24x1xf32>
      %h = sw.elementwise %x, %norm {kind = "div", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<24x64xf32>, tensor<24x1xf32>) -> tensor<24x64xf32>
      %biased = sw.matmul %h, %w bias(%b : tensor<48xf32>) {plan = #sw.plan<fused = true, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 64>, reason = "the fused policy's cheapest"} : (tensor<24x64xf32>, tensor<64x48xf32>) -> tensor<24x48xf32>
      %up = sw.matmul %h, %u {plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 64>, reason = "this matmul has no fused form"} : (tensor<24x64xf32>, tensor<64x48xf32>) -> tensor<24x48xf32>
      %open = sw.elementwise %biased {kind = "tanh", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<24x48xf32>) -> tensor<24x48xf32>
      %0 = sw.elementwise %open, %up {kind = "mul", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<24x48xf32>, tensor<24x48xf32>) -> tensor<24x48xf32>
      sw.yield %0 : tensor<24x48xf32>
    } : tensor<24x48xf32>
    func.return %y : tensor<24x48xf32>
  }
}
