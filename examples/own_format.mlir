// A product with NF4 weights, which own_format.py defines. A row of w is 4 records of 34 bytes: 256 weights.
!weights = tensor<96x136xui8, #sw.panels<holds = "weights", width = 32, columns = 96, depth = 256, group = 64, format = "NF4", row_bytes = 136>>

func.func @main(%x: tensor<?x256xf32>, %w: !weights) -> tensor<?x96xf32> {
  %out = sw.qmatmul %x, %w : (tensor<?x256xf32>, !weights) -> tensor<?x96xf32>
  func.return %out : tensor<?x96xf32>
}
