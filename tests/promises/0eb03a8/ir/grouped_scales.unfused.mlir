builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<?x256xf16>, %w: tensor<256x256xi8>, %scales: tensor<256x4xf32>) -> tensor<?x256xf16> {
    %out = sw.qmatmul %x, %w, %scales {group_size = 64 : i64, plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 256>, reason = "the unfused policy's cheapest"} : (tensor<?x256xf16>, tensor<256x256xi8>, tensor<256x4xf32>) -> tensor<?x256xf16>
    func.return %out : tensor<?x256xf16>
  }
}
