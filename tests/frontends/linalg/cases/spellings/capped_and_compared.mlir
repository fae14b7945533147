#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1) -> (d0, 0)>
#map2 = affine_map<(d0, d1) -> (d1)>
#map3 = affine_map<(d0, d1) -> (d0, d1)>
#map4 = affine_map<(d0, d1, d2, d3) -> (d2, d3)>
#map5 = affine_map<(d0, d1, d2, d3) -> ()>
#map6 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map7 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
module {
  func.func @main(%arg0: tensor<2x4x5x3xf32>, %arg1: tensor<2x4x7x3xf32>, %arg2: tensor<2x4x7x6xf32>, %arg3: tensor<2x1x5x7xf32>, %arg4: tensor<5x7xi1>) -> tensor<2x4x5x6xf32> {
    %c0_i64 = arith.constant 0 : i64
    %cst = arith.constant 0.000000e+00 : f32
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<0xFF800000> : tensor<f32>
    %cst_2 = arith.constant 3.000000e+00 : f32
    %0 = tensor.empty() : tensor<2x4x3x7xf32>
    %transposed = linalg.transpose ins(%arg1 : tensor<2x4x7x3xf32>) outs(%0 : tensor<2x4x3x7xf32>) permutation = [0, 1, 3, 2] 
    %collapsed = tensor.collapse_shape %arg0 [[0, 1], [2], [3]] : tensor<2x4x5x3xf32> into tensor<8x5x3xf32>
    %collapsed_3 = tensor.collapse_shape %transposed [[0, 1], [2], [3]] : tensor<2x4x3x7xf32> into tensor<8x3x7xf32>
    %1 = tensor.empty() : tensor<8x5x7xf32>
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %3 = linalg.batch_matmul ins(%collapsed, %collapsed_3 : tensor<8x5x3xf32>, tensor<8x3x7xf32>) outs(%2 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %expanded = tensor.expand_shape %3 [[0, 1], [2], [3]] output_shape [2, 4, 5, 7] : tensor<8x5x7xf32> into tensor<2x4x5x7xf32>
    %4 = tensor.empty() : tensor<2x4x5x7xf32>
    %5 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded : tensor<2x4x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %25 = arith.divf %in, %cst_2 : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %6 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<2x4x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %25 = math.tanh %in : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%6 : tensor<2x4x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %25 = arith.mulf %in, %cst_2 : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %extracted_slice = tensor.extract_slice %arg0[0, 0, 0, 0] [1, 4, 5, 3] [1, 1, 1, 1] : tensor<2x4x5x3xf32> to tensor<1x4x5x3xf32>
    %collapsed_4 = tensor.collapse_shape %extracted_slice [[0, 1], [2], [3]] : tensor<1x4x5x3xf32> into tensor<4x5x3xf32>
    %extracted_slice_5 = tensor.extract_slice %collapsed_4[0, 0, 0] [1, 5, 3] [1, 1, 1] : tensor<4x5x3xf32> to tensor<1x5x3xf32>
    %collapsed_6 = tensor.collapse_shape %extracted_slice_5 [[0, 1], [2]] : tensor<1x5x3xf32> into tensor<5x3xf32>
    %extracted_slice_7 = tensor.extract_slice %collapsed_6[0, 0] [5, 1] [1, 1] : tensor<5x3xf32> to tensor<5x1xf32>
    %extracted_slice_8 = tensor.extract_slice %arg1[0, 0, 0, 0] [1, 4, 7, 3] [1, 1, 1, 1] : tensor<2x4x7x3xf32> to tensor<1x4x7x3xf32>
    %collapsed_9 = tensor.collapse_shape %extracted_slice_8 [[0, 1], [2], [3]] : tensor<1x4x7x3xf32> into tensor<4x7x3xf32>
    %extracted_slice_10 = tensor.extract_slice %collapsed_9[0, 0, 0] [1, 7, 3] [1, 1, 1] : tensor<4x7x3xf32> to tensor<1x7x3xf32>
    %collapsed_11 = tensor.collapse_shape %extracted_slice_10 [[0, 1], [2]] : tensor<1x7x3xf32> into tensor<7x3xf32>
    %extracted_slice_12 = tensor.extract_slice %collapsed_11[0, 0] [7, 1] [1, 1] : tensor<7x3xf32> to tensor<7x1xf32>
    %collapsed_13 = tensor.collapse_shape %extracted_slice_12 [[0, 1]] : tensor<7x1xf32> into tensor<7xf32>
    %8 = tensor.empty() : tensor<5x7xi1>
    %9 = linalg.generic {indexing_maps = [#map1, #map2, #map3], iterator_types = ["parallel", "parallel"]} ins(%extracted_slice_7, %collapsed_13 : tensor<5x1xf32>, tensor<7xf32>) outs(%8 : tensor<5x7xi1>) {
    ^bb0(%in: f32, %in_18: f32, %out: i1):
      %25 = arith.cmpf oge, %in, %in_18 : f32
      linalg.yield %25 : i1
    } -> tensor<5x7xi1>
    %10 = linalg.generic {indexing_maps = [#map4, #map, #map5, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%9, %7, %cst_1 : tensor<5x7xi1>, tensor<2x4x5x7xf32>, tensor<f32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: i1, %in_18: f32, %in_19: f32, %out: f32):
      %25 = arith.select %in, %in_18, %in_19 : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %11 = tensor.empty() : tensor<2x4x5xi64>
    %12 = linalg.fill ins(%c0_i64 : i64) outs(%11 : tensor<2x4x5xi64>) -> tensor<2x4x5xi64>
    %13 = tensor.empty() : tensor<2x4x5xf32>
    %14 = linalg.fill ins(%cst_0 : f32) outs(%13 : tensor<2x4x5xf32>) -> tensor<2x4x5xf32>
    %15:2 = linalg.generic {indexing_maps = [#map, #map6, #map6], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%10 : tensor<2x4x5x7xf32>) outs(%14, %12 : tensor<2x4x5xf32>, tensor<2x4x5xi64>) {
    ^bb0(%in: f32, %out: f32, %out_18: i64):
      %25 = linalg.index 3 : index
      %26 = arith.index_cast %25 : index to i64
      %27 = arith.maximumf %in, %out : f32
      %28 = arith.cmpf ogt, %in, %out : f32
      %29 = arith.select %28, %26, %out_18 : i64
      linalg.yield %27, %29 : f32, i64
    } -> (tensor<2x4x5xf32>, tensor<2x4x5xi64>)
    %expanded_14 = tensor.expand_shape %15#0 [[0], [1], [2, 3]] output_shape [2, 4, 5, 1] : tensor<2x4x5xf32> into tensor<2x4x5x1xf32>
    %16 = linalg.generic {indexing_maps = [#map, #map7, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10, %expanded_14 : tensor<2x4x5x7xf32>, tensor<2x4x5x1xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_18: f32, %out: f32):
      %25 = arith.subf %in, %in_18 : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %17 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%16 : tensor<2x4x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %25 = math.exp %in : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %18 = tensor.empty() : tensor<2x4x5x1xf32>
    %19 = linalg.fill ins(%cst : f32) outs(%18 : tensor<2x4x5x1xf32>) -> tensor<2x4x5x1xf32>
    %20 = linalg.generic {indexing_maps = [#map, #map7], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%17 : tensor<2x4x5x7xf32>) outs(%19 : tensor<2x4x5x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %25 = arith.addf %in, %out : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x1xf32>
    %21 = linalg.generic {indexing_maps = [#map, #map7, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %20 : tensor<2x4x5x7xf32>, tensor<2x4x5x1xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_18: f32, %out: f32):
      %25 = arith.divf %in, %in_18 : f32
      linalg.yield %25 : f32
    } -> tensor<2x4x5x7xf32>
    %collapsed_15 = tensor.collapse_shape %21 [[0, 1], [2], [3]] : tensor<2x4x5x7xf32> into tensor<8x5x7xf32>
    %collapsed_16 = tensor.collapse_shape %arg2 [[0, 1], [2], [3]] : tensor<2x4x7x6xf32> into tensor<8x7x6xf32>
    %22 = tensor.empty() : tensor<8x5x6xf32>
    %23 = linalg.fill ins(%cst : f32) outs(%22 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %24 = linalg.batch_matmul ins(%collapsed_15, %collapsed_16 : tensor<8x5x7xf32>, tensor<8x7x6xf32>) outs(%23 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %expanded_17 = tensor.expand_shape %24 [[0, 1], [2], [3]] output_shape [2, 4, 5, 6] : tensor<8x5x6xf32> into tensor<2x4x5x6xf32>
    return %expanded_17 : tensor<2x4x5x6xf32>
  }
}
