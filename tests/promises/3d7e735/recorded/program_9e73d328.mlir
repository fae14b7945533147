// Recorded under the policy "default".
builtin.module {
  func.func @lambda(%y: tensor<33x64xf32>) -> tensor<33x64xf32> {
    %0 = arith.constant 2.000000e+00 : f32 loc("program.py":60:26)
    %1 = sw.elementwise %y, %0 {kind = "mul"} : (tensor<33x64xf32>, f32) -> tensor<33x64xf32> loc("program.py":60:26)
    func.return %1 : tensor<33x64xf32> loc("program.py":60:1)
  } loc("program.py":60:1)
  func.func @main(%y: tensor<33x64xf32>) -> tensor<33x64xf32> {
    %0 = func.call @lambda(%y) : (tensor<33x64xf32>) -> tensor<33x64xf32> loc("program.py":61:39)
    %1 = func.call @lambda(%0) : (tensor<33x64xf32>) -> tensor<33x64xf32> loc("program.py":61:33)
    %2 = arith.constant 5.000000e-01 : f32 loc("program.py":61:33)
    %3 = sw.elementwise %1, %2 {kind = "mul"} : (tensor<33x64xf32>, f32) -> tensor<33x64xf32> loc("program.py":61:33)
    func.return %3 : tensor<33x64xf32> loc("program.py":61:1)
  } loc("program.py":61:1)
}
