#map = affine_map<(d0, d1, d2, d3) -> (d0, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map2 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map3 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main(%arg0: tensor<2x4x5x3xf32>, %arg1: tensor<2x4x7x3xf32>, %arg2: tensor<2x4x7x6xf32>, %arg3: tensor<2x1x5x7xf32>, %arg4: tensor<5x7xi1>) -> tensor<2x4x5x6xf32> {
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %extracted_slice = tensor.extract_slice %arg1[0, 0, 0, 0] [2, 1, 7, 3] [1, 1, 1, 1] : tensor<2x4x7x3xf32> to tensor<2x1x7x3xf32>
    %0 = tensor.empty() : tensor<2x1x3x7xf32>
    %transposed = linalg.transpose ins(%extracted_slice : tensor<2x1x7x3xf32>) outs(%0 : tensor<2x1x3x7xf32>) permutation = [0, 1, 3, 2] 
    %collapsed = tensor.collapse_shape %arg0 [[0, 1], [2], [3]] : tensor<2x4x5x3xf32> into tensor<8x5x3xf32>
    %1 = tensor.empty() : tensor<2x4x3x7xf32>
    %collapsed_1 = tensor.collapse_shape %transposed [[0, 1], [2], [3]] : tensor<2x1x3x7xf32> into tensor<2x3x7xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed_1 : tensor<2x3x7xf32>) outs(%1 : tensor<2x4x3x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<2x4x3x7xf32>
    %collapsed_2 = tensor.collapse_shape %2 [[0, 1], [2], [3]] : tensor<2x4x3x7xf32> into tensor<8x3x7xf32>
    %3 = tensor.empty() : tensor<8x5x7xf32>
    %4 = linalg.fill ins(%cst : f32) outs(%3 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %5 = linalg.batch_matmul ins(%collapsed, %collapsed_2 : tensor<8x5x3xf32>, tensor<8x3x7xf32>) outs(%4 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %expanded = tensor.expand_shape %5 [[0, 1], [2], [3]] output_shape [2, 4, 5, 7] : tensor<8x5x7xf32> into tensor<2x4x5x7xf32>
    %6 = tensor.empty() : tensor<2x4x5xi64>
    %7 = linalg.fill ins(%c0_i64 : i64) outs(%6 : tensor<2x4x5xi64>) -> tensor<2x4x5xi64>
    %8 = tensor.empty() : tensor<2x4x5xf32>
    %9 = linalg.fill ins(%cst_0 : f32) outs(%8 : tensor<2x4x5xf32>) -> tensor<2x4x5xf32>
    %10:2 = linalg.generic {indexing_maps = [#map1, #map2, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%expanded : tensor<2x4x5x7xf32>) outs(%9, %7 : tensor<2x4x5xf32>, tensor<2x4x5xi64>) {
    ^bb0(%in: f32, %out: f32, %out_9: i64):
      %23 = linalg.index 3 : index
      %24 = arith.index_cast %23 : index to i64
      %25 = arith.maximumf %in, %out : f32
      %26 = arith.cmpf ogt, %in, %out : f32
      %27 = arith.select %26, %24, %out_9 : i64
      linalg.yield %25, %27 : f32, i64
    } -> (tensor<2x4x5xf32>, tensor<2x4x5xi64>)
    %expanded_3 = tensor.expand_shape %10#0 [[0], [1], [2, 3]] output_shape [2, 4, 5, 1] : tensor<2x4x5xf32> into tensor<2x4x5x1xf32>
    %11 = tensor.empty() : tensor<2x4x5x7xf32>
    %12 = linalg.generic {indexing_maps = [#map1, #map3, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %expanded_3 : tensor<2x4x5x7xf32>, tensor<2x4x5x1xf32>) outs(%11 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_9: f32, %out: f32):
      %23 = arith.subf %in, %in_9 : f32
      linalg.yield %23 : f32
    } -> tensor<2x4x5x7xf32>
    %13 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%12 : tensor<2x4x5x7xf32>) outs(%11 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %23 = math.exp %in : f32
      linalg.yield %23 : f32
    } -> tensor<2x4x5x7xf32>
    %14 = tensor.empty() : tensor<2x4x5x1xf32>
    %15 = linalg.fill ins(%cst : f32) outs(%14 : tensor<2x4x5x1xf32>) -> tensor<2x4x5x1xf32>
    %16 = linalg.generic {indexing_maps = [#map1, #map3], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%13 : tensor<2x4x5x7xf32>) outs(%15 : tensor<2x4x5x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %23 = arith.addf %in, %out : f32
      linalg.yield %23 : f32
    } -> tensor<2x4x5x1xf32>
    %17 = linalg.generic {indexing_maps = [#map1, #map3, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%13, %16 : tensor<2x4x5x7xf32>, tensor<2x4x5x1xf32>) outs(%11 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_9: f32, %out: f32):
      %23 = arith.divf %in, %in_9 : f32
      linalg.yield %23 : f32
    } -> tensor<2x4x5x7xf32>
    %extracted_slice_4 = tensor.extract_slice %arg2[0, 0, 0, 0] [2, 1, 7, 6] [1, 1, 1, 1] : tensor<2x4x7x6xf32> to tensor<2x1x7x6xf32>
    %collapsed_5 = tensor.collapse_shape %17 [[0, 1], [2], [3]] : tensor<2x4x5x7xf32> into tensor<8x5x7xf32>
    %18 = tensor.empty() : tensor<2x4x7x6xf32>
    %collapsed_6 = tensor.collapse_shape %extracted_slice_4 [[0, 1], [2], [3]] : tensor<2x1x7x6xf32> into tensor<2x7x6xf32>
    %19 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%collapsed_6 : tensor<2x7x6xf32>) outs(%18 : tensor<2x4x7x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<2x4x7x6xf32>
    %collapsed_7 = tensor.collapse_shape %19 [[0, 1], [2], [3]] : tensor<2x4x7x6xf32> into tensor<8x7x6xf32>
    %20 = tensor.empty() : tensor<8x5x6xf32>
    %21 = linalg.fill ins(%cst : f32) outs(%20 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %22 = linalg.batch_matmul ins(%collapsed_5, %collapsed_7 : tensor<8x5x7xf32>, tensor<8x7x6xf32>) outs(%21 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %expanded_8 = tensor.expand_shape %22 [[0, 1], [2], [3]] output_shape [2, 4, 5, 6] : tensor<8x5x6xf32> into tensor<2x4x5x6xf32>
    return %expanded_8 : tensor<2x4x5x6xf32>
  }
}
