// Causal attention for many queries. docs/one-layer.md walks through its tiles.
!heads = tensor<1x12x512x64xf32>
func.func @main(%q: !heads, %k: !heads, %v: !heads) -> !heads {
  %out = sw.attention %q, %k, %v {causal = "upper_left"} : (!heads, !heads, !heads) -> !heads
  func.return %out : !heads
}
