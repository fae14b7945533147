builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<?x256xf32>, %gain: tensor<256xf32>, %gate: tensor<768x256xf32, #sw.panels<holds = "weights", width = 16, columns = 768, depth = 256>> {sw.constant, sw.transposed}, %up: tensor<768x256xf32, #sw.panels<holds = "weights", width = 16, columns = 768, depth = 256>> {sw.constant, sw.transposed}, %down: tensor<256x768xf32, #sw.panels<holds = "weights", width = 16, columns = 256, depth = 768>> {sw.constant, sw.transposed}) -> tensor<?x256xf32> {
    %one = arith.constant 1.000000e+00 : f32
    %share = arith.constant 3.906250e-03 : f32
    %eps = arith.constant 1.000000e-05 : f32
    %gated = sw.fusion attributes {kinds = "chain, siblings, epilogue, prologue", reason = "chain: chosen by policy fused; siblings: chosen by policy fused; epilogue: chosen by policy fused; prologue: chosen by policy fused"} {
      %squares = sw.elementwise %x, %x {kind = "mul", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x256xf32>, tensor<?x256xf32>) -> tensor<?x256xf32>
      %sum = sw.reduce %squares {kind = "sum", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x256xf32>) -> tensor<?x1xf32>
      %mean = sw.elementwise %sum, %share {kind = "mul", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x1xf32>, f32) -> tensor<?x1xf32>
      %floored = sw.elementwise %mean, %eps {kind = "add", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x1xf32>, f32) -> tensor<?x1xf32>
      %rms = sw.elementwise %floored {kind = "sqrt", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x1xf32>) -> tensor<?x1xf32>
      %unit = sw.elementwise %x, %rms {kind = "div", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x256xf32>, tensor<?x1xf32>) -> tensor<?x256xf32>
      %h = sw.elementwise %unit, %gain {kind = "mul", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x256xf32>, tensor<256xf32>) -> tensor<?x256xf32>
      %g = sw.matmul %h, %gate {plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 256>, reason = "this matmul has no fused form", transpose_b} : (tensor<?x256xf32>, tensor<768x256xf32, #sw.panels<holds = "weights", width = 16, columns = 768, depth = 256>>) -> tensor<?x768xf32>
      %u = sw.matmul %h, %up {plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 256>, reason = "this matmul has no fused form", transpose_b} : (tensor<?x256xf32>, tensor<768x256xf32, #sw.panels<holds = "weights", width = 16, columns = 768, depth = 256>>) -> tensor<?x768xf32>
      %minus = sw.elementwise %g {kind = "neg", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x768xf32>) -> tensor<?x768xf32>
      %exp = sw.elementwise %minus {kind = "exp", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x768xf32>) -> tensor<?x768xf32>
      %below = sw.elementwise %exp, %one {kind = "add", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x768xf32>, f32) -> tensor<?x768xf32>
      %silu = sw.elementwise %g, %below {kind = "div", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x768xf32>, tensor<?x768xf32>) -> tensor<?x768xf32>
      %0 = sw.elementwise %silu, %u {kind = "mul", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x768xf32>, tensor<?x768xf32>) -> tensor<?x768xf32>
      sw.yield %0 : tensor<?x768xf32>
    } : tensor<?x768xf32>
    %out = sw.fusion attributes {kinds = "epilogue", reason = "epilogue: chosen by policy fused"} {
      %y = sw.matmul %gated, %down {plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 64>, reason = "this matmul has no fused form", transpose_b} : (tensor<?x768xf32>, tensor<256x768xf32, #sw.panels<holds = "weights", width = 16, columns = 256, depth = 768>>) -> tensor<?x256xf32>
      %1 = sw.elementwise %x, %y {kind = "add", plan = #sw.plan<fused = false, threads = 2, kernel = "rowwise">, reason = "this elementwise has no fused form"} : (tensor<?x256xf32>, tensor<?x256xf32>) -> tensor<?x256xf32>
      sw.yield %1 : tensor<?x256xf32>
    } : tensor<?x256xf32>
    func.return %out : tensor<?x256xf32>
  }
}
