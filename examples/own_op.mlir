// A step of Viterbi's algorithm, around the op that own_op.py defines. The ops before it fuse, as do those after.
func.func @main(%scores: tensor<?x100xf32>, %moves: tensor<100x100xf32>, %emitted: tensor<?x100xf32>) -> tensor<?x100xf32> {
  %odds = sw.softmax %moves : (tensor<100x100xf32>) -> tensor<100x100xf32>
  %costs = sw.elementwise %odds {kind = "log"} : (tensor<100x100xf32>) -> tensor<100x100xf32>
  %best = my.max_plus %scores, %costs : (tensor<?x100xf32>, tensor<100x100xf32>) -> tensor<?x100xf32>
  %next = sw.elementwise %best, %emitted {kind = "add"} : (tensor<?x100xf32>, tensor<?x100xf32>) -> tensor<?x100xf32>
  %shares = sw.softmax %next : (tensor<?x100xf32>) -> tensor<?x100xf32>
  func.return %shares : tensor<?x100xf32>
}
