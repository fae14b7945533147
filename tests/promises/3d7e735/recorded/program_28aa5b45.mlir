// Recorded under the policy "default".
builtin.module {
  func.func @main(%ids: tensor<2xi64>, %packed0.w: tensor<100x64xi8, #sw.panels<holds = "weights", width = 32, columns = 100, depth = 64, per_word = 4, group = 32>> {sw.constant}, %packed0.scales: tensor<100x2xf16, #sw.panels<holds = "factors", width = 32, columns = 100, depth = 64, per_word = 4, group = 32, narrow = true>> {sw.constant}) -> tensor<2x100xf32> {
    %0 = sw.gather_rows %ids, %packed0.w, %packed0.scales {group_size = 32 : i64} : (tensor<2xi64>, tensor<100x64xi8, #sw.panels<holds = "weights", width = 32, columns = 100, depth = 64, per_word = 4, group = 32>>, tensor<100x2xf16, #sw.panels<holds = "factors", width = 32, columns = 100, depth = 64, per_word = 4, group = 32, narrow = true>>) -> tensor<2x64xf32> loc("program.py":48:44)
    %1 = sw.qmatmul %0, %packed0.w, %packed0.scales {group_size = 32 : i64, activations = "int8"} : (tensor<2x64xf32>, tensor<100x64xi8, #sw.panels<holds = "weights", width = 32, columns = 100, depth = 64, per_word = 4, group = 32>>, tensor<100x2xf16, #sw.panels<holds = "factors", width = 32, columns = 100, depth = 64, per_word = 4, group = 32, narrow = true>>) -> tensor<2x100xf32> loc("program.py":48:33)
    func.return %1 : tensor<2x100xf32> loc("program.py":48:1)
  } loc("program.py":48:1)
}
