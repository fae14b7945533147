builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<4x128x96xf32>, %w: tensor<4x80x96xf32>, %counts: tensor<4xi32>) -> tensor<4x128x80xf32> {
    %out = sw.grouped_matmul %x, %w row_counts(%counts : tensor<4xi32>) {expected_rows = 8 : i64, plan = #sw.plan<fused = true, threads = 2, kernel = "adaptive", tile_rows = 6, block_rows = 144, block_columns = 256>, reason = "lowest estimate: 9.3 us, against 9.4 us fused on 1 thread"} : (tensor<4x128x96xf32>, tensor<4x80x96xf32>) -> tensor<4x128x80xf32>
    func.return %out : tensor<4x128x80xf32>
  }
}
