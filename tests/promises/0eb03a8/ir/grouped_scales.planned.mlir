builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<?x256xf16>, %w: tensor<256x256xi8>, %scales: tensor<256x4xf32>) -> tensor<?x256xf16> {
    %out = sw.qmatmul %x, %w, %scales {group_size = 64 : i64, plan = #sw.plan<fused = true, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 64>, reason = "lowest estimate: 76.0 us, against 90.2 us unfused on 2 threads and 128.3 us fused on 1 thread"} : (tensor<?x256xf16>, tensor<256x256xi8>, tensor<256x4xf32>) -> tensor<?x256xf16>
    func.return %out : tensor<?x256xf16>
  }
}
