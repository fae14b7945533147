// x + (silu(h @ gate) * (h @ up)) @ down, where h is the RMS norm of x. Which ops share a kernel is the policy's call.
!rows = tensor<?x256xf32>
!column = tensor<?x1xf32>
!hidden = tensor<?x768xf32>
func.func @main(%x: !rows, %gain: tensor<256xf32>, %gate: tensor<256x768xf32> {sw.constant},
                %up: tensor<256x768xf32> {sw.constant}, %down: tensor<768x256xf32> {sw.constant}) -> !rows {
  %one = arith.constant 1.0 : f32
  %share = arith.constant 0.00390625 : f32
  %eps = arith.constant 1.0e-05 : f32
  %squares = sw.elementwise %x, %x {kind = "mul"} : (!rows, !rows) -> !rows
  %sum = sw.reduce %squares {kind = "sum"} : (!rows) -> !column
  %mean = sw.elementwise %sum, %share {kind = "mul"} : (!column, f32) -> !column
  %floored = sw.elementwise %mean, %eps {kind = "add"} : (!column, f32) -> !column
  %rms = sw.elementwise %floored {kind = "sqrt"} : (!column) -> !column
  %unit = sw.elementwise %x, %rms {kind = "div"} : (!rows, !column) -> !rows
  %h = sw.elementwise %unit, %gain {kind = "mul"} : (!rows, tensor<256xf32>) -> !rows
  %g = sw.matmul %h, %gate : (!rows, tensor<256x768xf32>) -> !hidden
  %u = sw.matmul %h, %up : (!rows, tensor<256x768xf32>) -> !hidden
  %minus = sw.elementwise %g {kind = "neg"} : (!hidden) -> !hidden
  %exp = sw.elementwise %minus {kind = "exp"} : (!hidden) -> !hidden
  %below = sw.elementwise %exp, %one {kind = "add"} : (!hidden, f32) -> !hidden
  %silu = sw.elementwise %g, %below {kind = "div"} : (!hidden, !hidden) -> !hidden
  %gated = sw.elementwise %silu, %u {kind = "mul"} : (!hidden, !hidden) -> !hidden
  %y = sw.matmul %gated, %down : (!hidden, tensor<768x256xf32>) -> !rows
  %out = sw.elementwise %x, %y {kind = "add"} : (!rows, !rows) -> !rows
  func.return %out : !rows
}
