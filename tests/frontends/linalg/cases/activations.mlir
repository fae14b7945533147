#map = affine_map<(d0, d1) -> (d0, d1)>
#map1 = affine_map<(d0, d1) -> (d1)>
#map2 = affine_map<(d0) -> (d0)>
#map3 = affine_map<(d0, d1) -> (0, d1)>
module {
  func.func @main(%arg0: tensor<4x6xf32>) -> tensor<6xf32> {
    %c3_i64 = arith.constant 3 : i64
    %cst = arith.constant 4.471500e-02 : f32
    %cst_0 = arith.constant 7.977240e-01 : f32
    %cst_1 = arith.constant 1.000000e+00 : f32
    %cst_2 = arith.constant 5.000000e-01 : f32
    %cst_3 = arith.constant 0.000000e+00 : f32
    %c0_i64 = arith.constant 0 : i64
    %cst_4 = arith.constant 0xFF800000 : f32
    %cst_5 = arith.constant 0.000000e+00 : f64
    %cst_6 = arith.constant 3.000000e+00 : f64
    %cst_7 = arith.constant 0.69999999999999996 : f64
    %cst_8 = arith.constant -5.000000e-01 : f32
    %cst_9 = arith.constant 4.000000e+00 : f32
    %cst_10 = arith.constant 4.000000e+00 : f64
    %cst_11 = arith.constant 2.000000e+01 : f32
    %0 = tensor.empty() : tensor<4x6xf32>
    %1 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%0 : tensor<4x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = math.fpowi %in, %c3_i64 : f32, i64
      %36 = arith.mulf %35, %cst : f32
      %37 = arith.addf %in, %36 : f32
      %38 = arith.mulf %37, %cst_0 : f32
      %39 = math.tanh %38 : f32
      %40 = arith.addf %39, %cst_1 : f32
      %41 = arith.mulf %40, %cst_2 : f32
      %42 = arith.mulf %in, %41 : f32
      linalg.yield %42 : f32
    } -> tensor<4x6xf32>
    %2 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%1 : tensor<4x6xf32>) outs(%0 : tensor<4x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = arith.cmpf ult, %in, %cst_8 : f32
      %36 = arith.select %35, %cst_8, %in : f32
      %37 = arith.truncf %cst_7 : f64 to f32
      %38 = arith.cmpf ugt, %36, %37 : f32
      %39 = arith.select %38, %37, %36 : f32
      linalg.yield %39 : f32
    } -> tensor<4x6xf32>
    %3 = tensor.empty() : tensor<6xf32>
    %4 = linalg.fill ins(%cst_3 : f32) outs(%3 : tensor<6xf32>) -> tensor<6xf32>
    %5 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["reduction", "parallel"]} ins(%2 : tensor<4x6xf32>) outs(%4 : tensor<6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = arith.addf %in, %out : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %6 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel"]} ins(%5 : tensor<6xf32>) outs(%3 : tensor<6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = arith.divf %in, %cst_9 : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %7 = tensor.empty() : tensor<6xi64>
    %8 = linalg.fill ins(%c0_i64 : i64) outs(%7 : tensor<6xi64>) -> tensor<6xi64>
    %9 = linalg.fill ins(%cst_4 : f32) outs(%3 : tensor<6xf32>) -> tensor<6xf32>
    %10:2 = linalg.generic {indexing_maps = [#map, #map1, #map1], iterator_types = ["reduction", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%9, %8 : tensor<6xf32>, tensor<6xi64>) {
    ^bb0(%in: f32, %out: f32, %out_12: i64):
      %35 = linalg.index 0 : index
      %36 = arith.index_cast %35 : index to i64
      %37 = arith.maximumf %in, %out : f32
      %38 = arith.cmpf ogt, %in, %out : f32
      %39 = arith.select %38, %36, %out_12 : i64
      linalg.yield %37, %39 : f32, i64
    } -> (tensor<6xf32>, tensor<6xi64>)
    %11 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = ["parallel"]} ins(%6, %10#0 : tensor<6xf32>, tensor<6xf32>) outs(%3 : tensor<6xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %35 = arith.addf %in, %in_12 : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %12 = tensor.empty() : tensor<4x6xf64>
    %13 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%12 : tensor<4x6xf64>) {
    ^bb0(%in: f32, %out: f64):
      %35 = arith.extf %in : f32 to f64
      linalg.yield %35 : f64
    } -> tensor<4x6xf64>
    %14 = tensor.empty() : tensor<1x6xf64>
    %15 = linalg.fill ins(%cst_5 : f64) outs(%14 : tensor<1x6xf64>) -> tensor<1x6xf64>
    %16 = linalg.generic {indexing_maps = [#map, #map3], iterator_types = ["reduction", "parallel"]} ins(%13 : tensor<4x6xf64>) outs(%15 : tensor<1x6xf64>) {
    ^bb0(%in: f64, %out: f64):
      %35 = arith.addf %in, %out : f64
      linalg.yield %35 : f64
    } -> tensor<1x6xf64>
    %17 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%16 : tensor<1x6xf64>) outs(%14 : tensor<1x6xf64>) {
    ^bb0(%in: f64, %out: f64):
      %35 = arith.divf %in, %cst_10 : f64
      linalg.yield %35 : f64
    } -> tensor<1x6xf64>
    %18 = linalg.generic {indexing_maps = [#map, #map3, #map], iterator_types = ["parallel", "parallel"]} ins(%13, %17 : tensor<4x6xf64>, tensor<1x6xf64>) outs(%12 : tensor<4x6xf64>) {
    ^bb0(%in: f64, %in_12: f64, %out: f64):
      %35 = arith.subf %in, %in_12 : f64
      linalg.yield %35 : f64
    } -> tensor<4x6xf64>
    %19 = linalg.generic {indexing_maps = [#map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%18, %18 : tensor<4x6xf64>, tensor<4x6xf64>) outs(%12 : tensor<4x6xf64>) {
    ^bb0(%in: f64, %in_12: f64, %out: f64):
      %35 = arith.mulf %in, %in_12 : f64
      linalg.yield %35 : f64
    } -> tensor<4x6xf64>
    %20 = tensor.empty() : tensor<6xf64>
    %21 = linalg.fill ins(%cst_5 : f64) outs(%20 : tensor<6xf64>) -> tensor<6xf64>
    %22 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["reduction", "parallel"]} ins(%19 : tensor<4x6xf64>) outs(%21 : tensor<6xf64>) {
    ^bb0(%in: f64, %out: f64):
      %35 = arith.addf %in, %out : f64
      linalg.yield %35 : f64
    } -> tensor<6xf64>
    %23 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel"]} ins(%22 : tensor<6xf64>) outs(%20 : tensor<6xf64>) {
    ^bb0(%in: f64, %out: f64):
      %35 = arith.divf %in, %cst_6 : f64
      linalg.yield %35 : f64
    } -> tensor<6xf64>
    %24 = linalg.generic {indexing_maps = [#map2, #map2], iterator_types = ["parallel"]} ins(%23 : tensor<6xf64>) outs(%3 : tensor<6xf32>) {
    ^bb0(%in: f64, %out: f32):
      %35 = arith.truncf %in : f64 to f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %25 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = ["parallel"]} ins(%11, %24 : tensor<6xf32>, tensor<6xf32>) outs(%3 : tensor<6xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %35 = arith.addf %in, %in_12 : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %26 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%0 : tensor<4x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = arith.negf %in : f32
      %36 = math.exp %35 : f32
      %37 = arith.addf %36, %cst_1 : f32
      %38 = arith.divf %cst_1, %37 : f32
      linalg.yield %38 : f32
    } -> tensor<4x6xf32>
    %extracted_slice = tensor.extract_slice %26[1, 0] [1, 6] [1, 1] : tensor<4x6xf32> to tensor<1x6xf32>
    %collapsed = tensor.collapse_shape %extracted_slice [[0, 1]] : tensor<1x6xf32> into tensor<6xf32>
    %27 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = ["parallel"]} ins(%25, %collapsed : tensor<6xf32>, tensor<6xf32>) outs(%3 : tensor<6xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %35 = arith.addf %in, %in_12 : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %28 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%0 : tensor<4x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = math.exp %in : f32
      linalg.yield %35 : f32
    } -> tensor<4x6xf32>
    %29 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%28 : tensor<4x6xf32>) outs(%0 : tensor<4x6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = math.log1p %in : f32
      linalg.yield %35 : f32
    } -> tensor<4x6xf32>
    %30 = tensor.empty() : tensor<4x6xi1>
    %31 = linalg.generic {indexing_maps = [#map, #map], iterator_types = ["parallel", "parallel"]} ins(%arg0 : tensor<4x6xf32>) outs(%30 : tensor<4x6xi1>) {
    ^bb0(%in: f32, %out: i1):
      %35 = arith.cmpf ogt, %in, %cst_11 : f32
      linalg.yield %35 : i1
    } -> tensor<4x6xi1>
    %32 = linalg.generic {indexing_maps = [#map, #map, #map, #map], iterator_types = ["parallel", "parallel"]} ins(%31, %arg0, %29 : tensor<4x6xi1>, tensor<4x6xf32>, tensor<4x6xf32>) outs(%0 : tensor<4x6xf32>) {
    ^bb0(%in: i1, %in_12: f32, %in_13: f32, %out: f32):
      %35 = arith.select %in, %in_12, %in_13 : f32
      linalg.yield %35 : f32
    } -> tensor<4x6xf32>
    %33 = linalg.generic {indexing_maps = [#map, #map1], iterator_types = ["reduction", "parallel"]} ins(%32 : tensor<4x6xf32>) outs(%4 : tensor<6xf32>) {
    ^bb0(%in: f32, %out: f32):
      %35 = arith.addf %in, %out : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    %34 = linalg.generic {indexing_maps = [#map2, #map2, #map2], iterator_types = ["parallel"]} ins(%27, %33 : tensor<6xf32>, tensor<6xf32>) outs(%3 : tensor<6xf32>) {
    ^bb0(%in: f32, %in_12: f32, %out: f32):
      %35 = arith.addf %in, %in_12 : f32
      linalg.yield %35 : f32
    } -> tensor<6xf32>
    return %34 : tensor<6xf32>
  }
}
