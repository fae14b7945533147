// One query against 64 keys. The head lies along the vector lanes, and 17 fills no whole number of vectors.
// The plan asks for padding. Left to itself, the default policy would count lanes instead.
func.func @main(%q: tensor<1x8x1x17xf32>, %k: tensor<1x8x64x17xf32>, %v: tensor<1x8x64x17xf32>) -> tensor<1x8x1x17xf32> {
  %out = sw.attention %q, %k, %v {plan = #sw.plan<kernel = "head", pad = 16>}
    : (tensor<1x8x1x17xf32>, tensor<1x8x64x17xf32>, tensor<1x8x64x17xf32>) -> tensor<1x8x1x17xf32>
  func.return %out : tensor<1x8x1x17xf32>
}
