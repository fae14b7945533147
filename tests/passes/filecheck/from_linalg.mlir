// RUN: shapewise-opt %S/../../frontends/linalg/cases/attention.mlir -p 'sw-from-linalg,sw-plan{policy=fused},sw-fuse' | filecheck %s --check-prefix=ATTENTION
// RUN: shapewise-opt %S/../../frontends/linalg/cases/dequantized.mlir -p sw-from-linalg,sw-raise | filecheck %s --check-prefix=QUANTIZED
// RUN: shapewise-opt %S/../../frontends/linalg/cases/encoder_mlp.mlir -p 'sw-from-linalg,sw-fuse-kernels{policy=fused}' | filecheck %s --check-prefix=MLP

// ATTENTION:      func.func @main
// ATTENTION-NEXT: sw.attention %arg0, %arg1, %arg2 mask(%arg3
// ATTENTION-NEXT: func.return

// QUANTIZED:      func.func @main
// QUANTIZED-NEXT: sw.qmatmul %arg0, %arg1, %arg2 {group_size = 32
// QUANTIZED-NEXT: func.return

// The product keeps linalg's flattened rows, and its bias is an epilogue.
// MLP:      sw.fusion
// MLP:      sw.matmul {{.*}}, %arg1 {transpose_b}
// MLP-NOT:  sw.yield
// MLP:      %arg2 {kind = "add"
