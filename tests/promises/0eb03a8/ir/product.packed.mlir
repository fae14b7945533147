builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<3x40xf32>, %w: tensor<24x40xi8>, %scales: tensor<24x2xf32>) -> tensor<3x24xf32> {
    %0 = sw.pack %w : (tensor<24x40xi8>) -> tensor<24x40xi8, #sw.panels<holds = "weights", width = 16, columns = 24, depth = 40, per_word = 4, group = 32>>
    %1 = sw.pack %scales : (tensor<24x2xf32>) -> tensor<24x2xf32, #sw.panels<holds = "factors", width = 16, columns = 24, depth = 40, per_word = 4, group = 32>>
    %y = sw.qmatmul %x, %0, %1 {group_size = 32 : i64, plan = #sw.plan<fused = true, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 64>, reason = "lowest estimate: 0.4 us, against 0.6 us unfused on 1 thread"} : (tensor<3x40xf32>, tensor<24x40xi8, #sw.panels<holds = "weights", width = 16, columns = 24, depth = 40, per_word = 4, group = 32>>, tensor<24x2xf32, #sw.panels<holds = "factors", width = 16, columns = 24, depth = 40, per_word = 4, group = 32>>) -> tensor<3x24xf32>
    func.return %y : tensor<3x24xf32>
  }
}
