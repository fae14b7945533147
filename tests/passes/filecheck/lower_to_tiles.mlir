// RUN: shapewise-opt %s -p sw-lower-to-tiles | filecheck %s
// RUN: shapewise-opt %s -p sw-lower-to-tiles --print-op-generic | shapewise-opt | filecheck %s --check-prefix=AGAIN

!many = tensor<1x2x200x24xf32>
!half = tensor<1x2x200x24xf16>
builtin.module attributes {sw.target = "avx2"} {
  // Attention is a fold whose blocks end at the last row's own key. Only blocks on the edge are masked.
  // CHECK-LABEL: @causal(
  // CHECK: tile.grid (%h, %i) in 2, 13
  // CHECK: %row = tile.range 192 - %i * 16 to 200 {padded}
  // CHECK: %queries = tile.hold %scaled {loops = "row, d", transposes} : !tile.of<d: 24, row: 16, f32>
  // CHECK: %top, %total, %mixed = tile.fold (%key: !tile.of<key: 96, i64>) from 0 to {{.*}}end(%row)
  // CHECK: tile.prefetch %k[0, %h, %key + {{[0-9]+}}, %d] {spread
  // CHECK: %scores = tile.dot %keys, %queries over %d
  // CHECK: tile.when {{.*}} <= end(%key) else %scores
  // CHECK-NEXT: %visible = tile.index %key <= %row
  // CHECK: tile.reduce {{.*}} over %key {kind = "max", finite}
  // CHECK: {kind = "exp", softmax}
  // CHECK: tile.dot %values, %weights over %key
  // CHECK: } combine (%top_a, %total_a, %mixed_a, %top_b, %total_b, %mixed_b) {
  // CHECK: tile.store %result, %out[0, %h, %row, %channel] {loops = "channel, row", transposes}
  // AGAIN: tile.range 192 - %i * 16 to 200 {padded}
  // AGAIN: } combine (
  func.func @causal(%q: !many, %k: !many, %v: !many) -> !many {
    %out = sw.attention %q, %k, %v {causal = "upper_left", plan = #sw.plan<fused = true, threads = 1, kernel = "queries", tile_rows = 16, block_rows = 16, block_columns = 96>}
      : (!many, !many, !many) -> !many
    func.return %out : !many
  }

  // Narrow keys are staged as f32, once for the four points of a task.
  // CHECK-LABEL: @staged(
  // CHECK: tile.grid {{.*}} interleave = 4
  // CHECK: %keys = tile.hold %cast{{.*}} : !tile.of<key: 96, d: 24, f32>
  // CHECK: tile.dot %keys
  func.func @staged(%q: !many, %k: !half, %v: !half) -> !many {
    %out = sw.attention %q, %k, %v {plan = #sw.plan<fused = true, threads = 1, kernel = "queries", tile_rows = 16, block_rows = 64, block_columns = 96>}
      : (!many, !half, !half) -> !many
    func.return %out : !many
  }

  // For one query the head is in the lanes, and tasks share the keys.
  // CHECK-LABEL: @decoding(
  // CHECK: tile.fold {{.*}} from 0 to 200 init {{.*}} splits 2
  // CHECK: tile.prefetch %k[0, {{.*}}] {first}
  // CHECK: tile.dot %queries, %keys over %d {kernel = "inner"
  func.func @decoding(%q: tensor<1x2x1x24xf32>, %k: !many, %v: !many) -> tensor<1x2x1x24xf32> {
    %out = sw.attention %q, %k, %v {plan = #sw.plan<fused = true, threads = 2, kernel = "head", block_columns = 32, splits = 2>}
      : (tensor<1x2x1x24xf32>, !many, !many) -> tensor<1x2x1x24xf32>
    func.return %out : tensor<1x2x1x24xf32>
  }

  // A view leaves no op, so a value that is read at two places is computed at both.
  // CHECK-LABEL: @shifted(
  // CHECK: tile.load %x[%column + 1]
  // CHECK-NEXT: {kind = "tanh"}
  // CHECK-NEXT: tile.load %x[%column]
  // CHECK-NEXT: {kind = "tanh"}
  // CHECK-NEXT: {kind = "sub"}
  // CHECK-NEXT: tile.store
  func.func @shifted(%x: tensor<41xf32>) -> tensor<40xf32> {
    %out = sw.fusion {
      %y = sw.elementwise %x {kind = "tanh"} : (tensor<41xf32>) -> tensor<41xf32>
      %next = sw.slice %y {offsets = array<i64: 1>} : (tensor<41xf32>) -> tensor<40xf32>
      %this = sw.slice %y : (tensor<41xf32>) -> tensor<40xf32>
      %step = sw.elementwise %next, %this {kind = "sub"} : (tensor<40xf32>, tensor<40xf32>) -> tensor<40xf32>
      sw.yield %step : tensor<40xf32>
    } : tensor<40xf32>
    func.return %out : tensor<40xf32>
  }

  // How a product decodes its weights stays in the lowering of its dot.
  // CHECK-LABEL: @quantized(
  // CHECK: %weights = tile.weights {{.*}} scales {{.*}}format = "i4"} : memref<32x64xi4>
  // CHECK: tile.load %weights[%column, %k]
  // CHECK: tile.dot {{.*}} over %k {kernel = "direct"
  func.func @quantized(%x: tensor<1x64xf32>, %w: tensor<32x64xi4>, %scales: tensor<32x2xf32>) -> tensor<1x32xf32> {
    %out = sw.qmatmul %x, %w, %scales {group_size = 32, plan = #sw.plan<fused = true, threads = 1, kernel = "direct", block_columns = 64>}
      : (tensor<1x64xf32>, tensor<32x64xi4>, tensor<32x2xf32>) -> tensor<1x32xf32>
    func.return %out : tensor<1x32xf32>
  }
}
