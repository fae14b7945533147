// One query against 64 keys. The head lies along the vector lanes, and 17 fills no whole number of vectors.
func.func @main(%q: tensor<1x8x1x17xf32>, %k: tensor<1x8x64x17xf32>, %v: tensor<1x8x64x17xf32>) -> tensor<1x8x1x17xf32> {
  %out = sw.attention %q, %k, %v : (tensor<1x8x1x17xf32>, tensor<1x8x64x17xf32>, tensor<1x8x64x17xf32>) -> tensor<1x8x1x17xf32>
  func.return %out : tensor<1x8x1x17xf32>
}
