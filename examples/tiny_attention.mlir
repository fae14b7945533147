// A few microseconds of work: just enough to share between threads, and too little to wake one for.
func.func @main(%q: tensor<1x8x24x16xf32>, %k: tensor<1x8x24x16xf32>, %v: tensor<1x8x24x16xf32>) -> tensor<1x8x24x16xf32> {
  %out = sw.attention %q, %k, %v : (tensor<1x8x24x16xf32>, tensor<1x8x24x16xf32>, tensor<1x8x24x16xf32>) -> tensor<1x8x24x16xf32>
  func.return %out : tensor<1x8x24x16xf32>
}
