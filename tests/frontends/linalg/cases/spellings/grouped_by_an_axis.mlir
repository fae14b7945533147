#map = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d3, d4)>
#map1 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, d4)>
#map2 = affine_map<(d0, d1, d2, d3, d4) -> (d0, 0, 0, d3, d4)>
#map3 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3)>
#map4 = affine_map<(d0, d1, d2, d3, d4) -> (d0, d1, d2, d3, 0)>
module {
  func.func @main(%arg0: tensor<2x4x5x3xf32>, %arg1: tensor<2x4x7x3xf32>, %arg2: tensor<2x4x7x6xf32>, %arg3: tensor<2x1x5x7xf32>, %arg4: tensor<5x7xi1>) -> tensor<2x4x5x6xf32> {
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %extracted_slice = tensor.extract_slice %arg1[0, 0, 0, 0] [2, 2, 7, 3] [1, 1, 1, 1] : tensor<2x4x7x3xf32> to tensor<2x2x7x3xf32>
    %expanded = tensor.expand_shape %extracted_slice [[0], [1], [2, 3], [4]] output_shape [2, 2, 1, 7, 3] : tensor<2x2x7x3xf32> into tensor<2x2x1x7x3xf32>
    %0 = tensor.empty() : tensor<2x2x1x3x7xf32>
    %transposed = linalg.transpose ins(%expanded : tensor<2x2x1x7x3xf32>) outs(%0 : tensor<2x2x1x3x7xf32>) permutation = [0, 1, 2, 4, 3] 
    %collapsed = tensor.collapse_shape %arg0 [[0, 1], [2], [3]] : tensor<2x4x5x3xf32> into tensor<8x5x3xf32>
    %1 = tensor.empty() : tensor<2x2x2x3x7xf32>
    %collapsed_1 = tensor.collapse_shape %transposed [[0], [1, 2], [3], [4]] : tensor<2x2x1x3x7xf32> into tensor<2x2x3x7xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%collapsed_1 : tensor<2x2x3x7xf32>) outs(%1 : tensor<2x2x2x3x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<2x2x2x3x7xf32>
    %collapsed_2 = tensor.collapse_shape %2 [[0, 1, 2], [3], [4]] : tensor<2x2x2x3x7xf32> into tensor<8x3x7xf32>
    %3 = tensor.empty() : tensor<8x5x7xf32>
    %4 = linalg.fill ins(%cst : f32) outs(%3 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %5 = linalg.batch_matmul ins(%collapsed, %collapsed_2 : tensor<8x5x3xf32>, tensor<8x3x7xf32>) outs(%4 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %expanded_3 = tensor.expand_shape %5 [[0, 1, 2], [3], [4]] output_shape [2, 2, 2, 5, 7] : tensor<8x5x7xf32> into tensor<2x2x2x5x7xf32>
    %expanded_4 = tensor.expand_shape %arg3 [[0], [1, 2], [3], [4]] output_shape [2, 1, 1, 5, 7] : tensor<2x1x5x7xf32> into tensor<2x1x1x5x7xf32>
    %6 = tensor.empty() : tensor<2x2x2x5x7xf32>
    %7 = linalg.generic {indexing_maps = [#map1, #map2, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%expanded_3, %expanded_4 : tensor<2x2x2x5x7xf32>, tensor<2x1x1x5x7xf32>) outs(%6 : tensor<2x2x2x5x7xf32>) {
    ^bb0(%in: f32, %in_10: f32, %out: f32):
      %24 = arith.addf %in, %in_10 : f32
      linalg.yield %24 : f32
    } -> tensor<2x2x2x5x7xf32>
    %8 = tensor.empty() : tensor<2x2x2x5xi64>
    %9 = linalg.fill ins(%c0_i64 : i64) outs(%8 : tensor<2x2x2x5xi64>) -> tensor<2x2x2x5xi64>
    %10 = tensor.empty() : tensor<2x2x2x5xf32>
    %11 = linalg.fill ins(%cst_0 : f32) outs(%10 : tensor<2x2x2x5xf32>) -> tensor<2x2x2x5xf32>
    %12:2 = linalg.generic {indexing_maps = [#map1, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]} ins(%7 : tensor<2x2x2x5x7xf32>) outs(%11, %9 : tensor<2x2x2x5xf32>, tensor<2x2x2x5xi64>) {
    ^bb0(%in: f32, %out: f32, %out_10: i64):
      %24 = linalg.index 4 : index
      %25 = arith.index_cast %24 : index to i64
      %26 = arith.maximumf %in, %out : f32
      %27 = arith.cmpf ogt, %in, %out : f32
      %28 = arith.select %27, %25, %out_10 : i64
      linalg.yield %26, %28 : f32, i64
    } -> (tensor<2x2x2x5xf32>, tensor<2x2x2x5xi64>)
    %expanded_5 = tensor.expand_shape %12#0 [[0], [1], [2], [3, 4]] output_shape [2, 2, 2, 5, 1] : tensor<2x2x2x5xf32> into tensor<2x2x2x5x1xf32>
    %13 = linalg.generic {indexing_maps = [#map1, #map4, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%7, %expanded_5 : tensor<2x2x2x5x7xf32>, tensor<2x2x2x5x1xf32>) outs(%6 : tensor<2x2x2x5x7xf32>) {
    ^bb0(%in: f32, %in_10: f32, %out: f32):
      %24 = arith.subf %in, %in_10 : f32
      linalg.yield %24 : f32
    } -> tensor<2x2x2x5x7xf32>
    %14 = linalg.generic {indexing_maps = [#map1, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%13 : tensor<2x2x2x5x7xf32>) outs(%6 : tensor<2x2x2x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %24 = math.exp %in : f32
      linalg.yield %24 : f32
    } -> tensor<2x2x2x5x7xf32>
    %15 = tensor.empty() : tensor<2x2x2x5x1xf32>
    %16 = linalg.fill ins(%cst : f32) outs(%15 : tensor<2x2x2x5x1xf32>) -> tensor<2x2x2x5x1xf32>
    %17 = linalg.generic {indexing_maps = [#map1, #map4], iterator_types = ["parallel", "parallel", "parallel", "parallel", "reduction"]} ins(%14 : tensor<2x2x2x5x7xf32>) outs(%16 : tensor<2x2x2x5x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %24 = arith.addf %in, %out : f32
      linalg.yield %24 : f32
    } -> tensor<2x2x2x5x1xf32>
    %18 = linalg.generic {indexing_maps = [#map1, #map4, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%14, %17 : tensor<2x2x2x5x7xf32>, tensor<2x2x2x5x1xf32>) outs(%6 : tensor<2x2x2x5x7xf32>) {
    ^bb0(%in: f32, %in_10: f32, %out: f32):
      %24 = arith.divf %in, %in_10 : f32
      linalg.yield %24 : f32
    } -> tensor<2x2x2x5x7xf32>
    %extracted_slice_6 = tensor.extract_slice %arg2[0, 0, 0, 0] [2, 2, 7, 6] [1, 1, 1, 1] : tensor<2x4x7x6xf32> to tensor<2x2x7x6xf32>
    %collapsed_7 = tensor.collapse_shape %18 [[0, 1, 2], [3], [4]] : tensor<2x2x2x5x7xf32> into tensor<8x5x7xf32>
    %19 = tensor.empty() : tensor<2x2x2x7x6xf32>
    %20 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["parallel", "parallel", "parallel", "parallel", "parallel"]} ins(%extracted_slice_6 : tensor<2x2x7x6xf32>) outs(%19 : tensor<2x2x2x7x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      linalg.yield %in : f32
    } -> tensor<2x2x2x7x6xf32>
    %collapsed_8 = tensor.collapse_shape %20 [[0, 1, 2], [3], [4]] : tensor<2x2x2x7x6xf32> into tensor<8x7x6xf32>
    %21 = tensor.empty() : tensor<8x5x6xf32>
    %22 = linalg.fill ins(%cst : f32) outs(%21 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %23 = linalg.batch_matmul ins(%collapsed_7, %collapsed_8 : tensor<8x5x7xf32>, tensor<8x7x6xf32>) outs(%22 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %expanded_9 = tensor.expand_shape %23 [[0, 1], [2], [3]] output_shape [2, 4, 5, 6] : tensor<8x5x6xf32> into tensor<2x4x5x6xf32>
    return %expanded_9 : tensor<2x4x5x6xf32>
  }
}
