#map = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, d3)>
#map1 = affine_map<(d0, d1, d2, d3) -> (d0, 0, d2, d3)>
#map2 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2, 0)>
#map3 = affine_map<(d0, d1, d2, d3) -> (d0, d1, d2)>
#map4 = affine_map<(d0, d1, d2, d3) -> ()>
module {
  func.func @main(%arg0: tensor<2x4x5x3xf32>, %arg1: tensor<2x4x7x3xf32>, %arg2: tensor<2x4x7x6xf32>, %arg3: tensor<2x1x5x7xf32>, %arg4: tensor<5x7xi1>) -> tensor<2x4x5x6xf32> {
    %cst = arith.constant 0.000000e+00 : f32
    %true = arith.constant true
    %c0_i64 = arith.constant 0 : i64
    %cst_0 = arith.constant 0xFF800000 : f32
    %cst_1 = arith.constant dense<0.000000e+00> : tensor<f32>
    %cst_2 = arith.constant 0xFFF0000000000000 : f64
    %0 = tensor.empty() : tensor<2x4x3x7xf32>
    %transposed = linalg.transpose ins(%arg1 : tensor<2x4x7x3xf32>) outs(%0 : tensor<2x4x3x7xf32>) permutation = [0, 1, 3, 2] 
    %collapsed = tensor.collapse_shape %arg0 [[0, 1], [2], [3]] : tensor<2x4x5x3xf32> into tensor<8x5x3xf32>
    %collapsed_3 = tensor.collapse_shape %transposed [[0, 1], [2], [3]] : tensor<2x4x3x7xf32> into tensor<8x3x7xf32>
    %1 = tensor.empty() : tensor<8x5x7xf32>
    %2 = linalg.fill ins(%cst : f32) outs(%1 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %3 = linalg.batch_matmul ins(%collapsed, %collapsed_3 : tensor<8x5x3xf32>, tensor<8x3x7xf32>) outs(%2 : tensor<8x5x7xf32>) -> tensor<8x5x7xf32>
    %expanded = tensor.expand_shape %3 [[0, 1], [2], [3]] output_shape [2, 4, 5, 7] : tensor<8x5x7xf32> into tensor<2x4x5x7xf32>
    %4 = tensor.empty() : tensor<2x4x5x7xf32>
    %5 = linalg.generic {indexing_maps = [#map, #map1, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%expanded, %arg3 : tensor<2x4x5x7xf32>, tensor<2x1x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_8: f32, %out: f32):
      %26 = arith.addf %in, %in_8 : f32
      linalg.yield %26 : f32
    } -> tensor<2x4x5x7xf32>
    %6 = tensor.empty() : tensor<2x4x5x7xi1>
    %7 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5 : tensor<2x4x5x7xf32>) outs(%6 : tensor<2x4x5x7xi1>) {
    ^bb0(%in: f32, %out: i1):
      %26 = arith.extf %in : f32 to f64
      %27 = arith.cmpf oeq, %26, %cst_2 : f64
      linalg.yield %27 : i1
    } -> tensor<2x4x5x7xi1>
    %8 = tensor.empty() : tensor<2x4x5x1xi1>
    %9 = linalg.fill ins(%true : i1) outs(%8 : tensor<2x4x5x1xi1>) -> tensor<2x4x5x1xi1>
    %10 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%7 : tensor<2x4x5x7xi1>) outs(%9 : tensor<2x4x5x1xi1>) {
    ^bb0(%in: i1, %out: i1):
      %26 = arith.andi %in, %out : i1
      linalg.yield %26 : i1
    } -> tensor<2x4x5x1xi1>
    %11 = tensor.empty() : tensor<2x4x5xi64>
    %12 = linalg.fill ins(%c0_i64 : i64) outs(%11 : tensor<2x4x5xi64>) -> tensor<2x4x5xi64>
    %13 = tensor.empty() : tensor<2x4x5xf32>
    %14 = linalg.fill ins(%cst_0 : f32) outs(%13 : tensor<2x4x5xf32>) -> tensor<2x4x5xf32>
    %15:2 = linalg.generic {indexing_maps = [#map, #map3, #map3], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%5 : tensor<2x4x5x7xf32>) outs(%14, %12 : tensor<2x4x5xf32>, tensor<2x4x5xi64>) {
    ^bb0(%in: f32, %out: f32, %out_8: i64):
      %26 = linalg.index 3 : index
      %27 = arith.index_cast %26 : index to i64
      %28 = arith.maximumf %in, %out : f32
      %29 = arith.cmpf ogt, %in, %out : f32
      %30 = arith.select %29, %27, %out_8 : i64
      linalg.yield %28, %30 : f32, i64
    } -> (tensor<2x4x5xf32>, tensor<2x4x5xi64>)
    %expanded_4 = tensor.expand_shape %15#0 [[0], [1], [2, 3]] output_shape [2, 4, 5, 1] : tensor<2x4x5xf32> into tensor<2x4x5x1xf32>
    %16 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%5, %expanded_4 : tensor<2x4x5x7xf32>, tensor<2x4x5x1xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_8: f32, %out: f32):
      %26 = arith.subf %in, %in_8 : f32
      linalg.yield %26 : f32
    } -> tensor<2x4x5x7xf32>
    %17 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%16 : tensor<2x4x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %out: f32):
      %26 = math.exp %in : f32
      linalg.yield %26 : f32
    } -> tensor<2x4x5x7xf32>
    %18 = tensor.empty() : tensor<2x4x5x1xf32>
    %19 = linalg.fill ins(%cst : f32) outs(%18 : tensor<2x4x5x1xf32>) -> tensor<2x4x5x1xf32>
    %20 = linalg.generic {indexing_maps = [#map, #map2], iterator_types = ["parallel", "parallel", "parallel", "reduction"]} ins(%17 : tensor<2x4x5x7xf32>) outs(%19 : tensor<2x4x5x1xf32>) {
    ^bb0(%in: f32, %out: f32):
      %26 = arith.addf %in, %out : f32
      linalg.yield %26 : f32
    } -> tensor<2x4x5x1xf32>
    %21 = linalg.generic {indexing_maps = [#map, #map2, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%17, %20 : tensor<2x4x5x7xf32>, tensor<2x4x5x1xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: f32, %in_8: f32, %out: f32):
      %26 = arith.divf %in, %in_8 : f32
      linalg.yield %26 : f32
    } -> tensor<2x4x5x7xf32>
    %22 = linalg.generic {indexing_maps = [#map2, #map4, #map, #map], iterator_types = ["parallel", "parallel", "parallel", "parallel"]} ins(%10, %cst_1, %21 : tensor<2x4x5x1xi1>, tensor<f32>, tensor<2x4x5x7xf32>) outs(%4 : tensor<2x4x5x7xf32>) {
    ^bb0(%in: i1, %in_8: f32, %in_9: f32, %out: f32):
      %26 = arith.select %in, %in_8, %in_9 : f32
      linalg.yield %26 : f32
    } -> tensor<2x4x5x7xf32>
    %collapsed_5 = tensor.collapse_shape %22 [[0, 1], [2], [3]] : tensor<2x4x5x7xf32> into tensor<8x5x7xf32>
    %collapsed_6 = tensor.collapse_shape %arg2 [[0, 1], [2], [3]] : tensor<2x4x7x6xf32> into tensor<8x7x6xf32>
    %23 = tensor.empty() : tensor<8x5x6xf32>
    %24 = linalg.fill ins(%cst : f32) outs(%23 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %25 = linalg.batch_matmul ins(%collapsed_5, %collapsed_6 : tensor<8x5x7xf32>, tensor<8x7x6xf32>) outs(%24 : tensor<8x5x6xf32>) -> tensor<8x5x6xf32>
    %expanded_7 = tensor.expand_shape %25 [[0, 1], [2], [3]] output_shape [2, 4, 5, 6] : tensor<8x5x6xf32> into tensor<2x4x5x6xf32>
    return %expanded_7 : tensor<2x4x5x6xf32>
  }
}
