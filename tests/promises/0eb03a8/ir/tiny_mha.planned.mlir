builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: tensor<16x16x16xf32>, %w_in: tensor<48x16xf32>, %b_in: tensor<48xf32>, %w_out: tensor<16x16xf32>, %b_out: tensor<16xf32>) -> tensor<16x16x16xf32> {
    %qkv = sw.matmul %x, %w_in bias(%b_in : tensor<48xf32>) {transpose_b, plan = #sw.plan<fused = false, threads = 2, kernel = "blocked", tile_rows = 6, block_rows = 48, block_columns = 64>, reason = "lowest estimate: 9.5 us, against 9.7 us unfused on 1 thread"} : (tensor<16x16x16xf32>, tensor<48x16xf32>) -> tensor<16x16x48xf32>
    %split = sw.reshape %qkv : (tensor<16x16x48xf32>) -> tensor<16x16x24x2xf32>
    %heads = sw.transpose %split {permutation = array<i64: 0, 2, 1, 3>} : (tensor<16x16x24x2xf32>) -> tensor<16x24x16x2xf32>
    %q = sw.slice %heads {offsets = array<i64: 0, 0, 0, 0>} : (tensor<16x24x16x2xf32>) -> tensor<16x8x16x2xf32>
    %k = sw.slice %heads {offsets = array<i64: 0, 8, 0, 0>} : (tensor<16x24x16x2xf32>) -> tensor<16x8x16x2xf32>
    %v = sw.slice %heads {offsets = array<i64: 0, 16, 0, 0>} : (tensor<16x24x16x2xf32>) -> tensor<16x8x16x2xf32>
    %mixed = sw.attention %q, %k, %v {plan = #sw.plan<fused = true, threads = 2, kernel = "queries", tile_rows = 16, block_rows = 16, block_columns = 96>, reason = "lowest estimate: 17.0 us, against 22.2 us fused on 1 thread and 56.8 us unfused on 2 threads"} : (tensor<16x8x16x2xf32>, tensor<16x8x16x2xf32>, tensor<16x8x16x2xf32>) -> tensor<16x8x16x2xf32>
    %rows = sw.transpose %mixed {permutation = array<i64: 0, 2, 1, 3>} : (tensor<16x8x16x2xf32>) -> tensor<16x16x8x2xf32>
    %merged = sw.reshape %rows : (tensor<16x16x8x2xf32>) -> tensor<16x16x16xf32>
    %out = sw.matmul %merged, %w_out bias(%b_out : tensor<16xf32>) {transpose_b, plan = #sw.plan<fused = false, threads = 1, kernel = "blocked", tile_rows = 6, block_rows = 144, block_columns = 64>, reason = "lowest estimate: 3.8 us, against 6.4 us unfused on 2 threads"} : (tensor<16x16x16xf32>, tensor<16x16xf32>) -> tensor<16x16x16xf32>
    func.return %out : tensor<16x16x16xf32>
  }
}
