// RUN: shapewise-opt %S/../../frontends/linalg/cases/attention.mlir -p 'sw-from-linalg,sw-plan{policy=fused},sw-fuse' | filecheck %s --check-prefix=ATTENTION
// RUN: shapewise-opt %S/../../frontends/linalg/cases/dequantized.mlir -p sw-from-linalg,sw-raise | filecheck %s --check-prefix=QUANTIZED
// RUN: shapewise-opt %S/../../frontends/linalg/cases/encoder_mlp.mlir -p 'sw-from-linalg,sw-fuse-kernels{policy=fused}' | filecheck %s --check-prefix=MLP

// ATTENTION:      func.func @main
// ATTENTION-NEXT: sw.attention %arg0, %arg1, %arg2 mask(%arg3
// ATTENTION-NEXT: func.return

// QUANTIZED:      func.func @main
// QUANTIZED-NEXT: sw.qmatmul %arg0, %arg1, %arg2 {group_size = 32
// QUANTIZED-NEXT: func.return

// The reshapes around the products do not keep the bias and the GELU apart.
// MLP:      sw.fusion
// MLP-NOT:  sw.yield
// MLP:      %arg2 {kind = "add"
// MLP-NOT:  sw.yield
// MLP:      kind = "erf"
