// huge_gemv in miniature: 50 rows span the same 2.5e9 elements, so from row 43 on, row * stride no
// longer fits in 32 bits. The gaps between the rows are only address space, and take no memory.
func.func @main(%matrix: tensor<50x1000xf16> {sw.strides = array<i64: 50000000, 1>},
                %vector: tensor<1000xf16>) -> tensor<50xf16> {
  %out = sw.matmul %matrix, %vector : (tensor<50x1000xf16>, tensor<1000xf16>) -> tensor<50xf16>
  func.return %out : tensor<50xf16>
}
