// huge_gemv in miniature: its rows lie 2^30 elements apart, so the last starts at 2^31, one past what
// 32 bits hold. The gaps between the rows are only address space, and take no memory.
func.func @main(%matrix: tensor<3x1000xf16> {sw.strides = array<i64: 1073741824, 1>},
                %vector: tensor<1000xf16>) -> tensor<3xf16> {
  %out = sw.matmul %matrix, %vector : (tensor<3x1000xf16>, tensor<1000xf16>) -> tensor<3xf16>
  func.return %out : tensor<3xf16>
}
