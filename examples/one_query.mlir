// Causal attention for one query, whose keys two tasks share. docs/one-layer.md walks through its tiles.
!one = tensor<1x2x1x64xf32>
!all = tensor<1x2x4096x64xf32>
func.func @main(%q: !one, %k: !all, %v: !all) -> !one {
  %out = sw.attention %q, %k, %v {causal = "lower_right", plan = #sw.plan<threads = 2, splits = 2>} : (!one, !all, !all) -> !one
  func.return %out : !one
}
