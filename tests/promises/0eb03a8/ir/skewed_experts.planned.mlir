builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<?x256xf8E4M3FN>, %w: tensor<4x384x256xf8E4M3FN>, %scales: tensor<4x3x2xf32>, %row_scales: tensor<?x2xf32>, %ids: tensor<?xi32>) -> tensor<?x384xbf16> {
    %out = sw.grouped_matmul %x, %w scales(%scales : tensor<4x3x2xf32>) row_scales(%row_scales : tensor<?x2xf32>) group_ids(%ids : tensor<?xi32>) {block_shape = array<i64: 128, 128>, plan = #sw.plan<fused = true, threads = 2, kernel = "adaptive", tile_rows = 6, block_rows = 144, block_columns = 64>, reason = "lowest estimate: 121.4 us, against 224.3 us fused on 1 thread"} : (tensor<?x256xf8E4M3FN>, tensor<4x384x256xf8E4M3FN>) -> tensor<?x384xbf16>
    func.return %out : tensor<?x384xbf16>
  }
}
