func.func @main(%x: tensor<3x40xf32>, %w: tensor<24x40xi8>, %scales: tensor<24x2xf32>) -> tensor<3x24xf32> {
  %y = sw.qmatmul %x, %w, %scales {group_size = 32} : (tensor<3x40xf32>, tensor<24x40xi8>, tensor<24x2xf32>) -> tensor<3x24xf32>
  func.return %y : tensor<3x24xf32>
}
