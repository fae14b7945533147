func.func @main(%x: tensor<24x64xf32>, %w: tensor<64x48xf32>, %u: tensor<64x48xf32>, %b: tensor<48xf32>) -> tensor<24x48xf32> {
  %squares = sw.elementwise %x, %x {kind = "mul"} : (tensor<24x64xf32>, tensor<24x64xf32>) -> tensor<24x64xf32>
  %sum = sw.reduce %squares {kind = "sum"} : (tensor<24x64xf32>) -> tensor<24x1xf32>
  %norm = sw.elementwise %sum {kind = "sqrt"} : (tensor<24x1xf32>) -> tensor<24x1xf32>
  %h = sw.elementwise %x, %norm {kind = "div"} : (tensor<24x64xf32>, tensor<24x1xf32>) -> tensor<24x64xf32>
  %gate = sw.matmul %h, %w : (tensor<24x64xf32>, tensor<64x48xf32>) -> tensor<24x48xf32>
  %biased = sw.elementwise %gate, %b {kind = "add"} : (tensor<24x48xf32>, tensor<48xf32>) -> tensor<24x48xf32>
  %up = sw.matmul %h, %u : (tensor<24x64xf32>, tensor<64x48xf32>) -> tensor<24x48xf32>
  %open = sw.elementwise %biased {kind = "tanh"} : (tensor<24x48xf32>) -> tensor<24x48xf32>
  %y = sw.elementwise %open, %up {kind = "mul"} : (tensor<24x48xf32>, tensor<24x48xf32>) -> tensor<24x48xf32>
  func.return %y : tensor<24x48xf32>
}
