// RUN: shapewise opt %s -p sw-pipeline -t asm --target avx2 | filecheck %s --check-prefix AVX2
// RUN: shapewise opt %s -p sw-pipeline -t asm --target avx512 | filecheck %s --check-prefix AVX512
// RUN: shapewise opt %s -p sw-pipeline -t asm --target avx-vnni | filecheck %s --check-prefix AVX-VNNI
// RUN: shapewise opt %s -p sw-pipeline -t asm --target neon | filecheck %s --check-prefix NEON
// RUN: shapewise opt %s -p sw-pipeline -t asm --target x86-64 | filecheck %s --check-prefix X86-64
// RUN: shapewise opt %s -p sw-pipeline -t asm --target neon-nodot | filecheck %s --check-prefix NEON-NODOT

// Bytes are multiplied by the best dot product that each target has.
func.func @main(%x: tensor<2x64xf32>, %w: tensor<32x64xi8> {sw.constant}, %scales: tensor<32x1xf32> {sw.constant}) -> tensor<2x32xf32> {
  %out = sw.qmatmul %x, %w, %scales {activations = "int8", plan = #sw.plan<fused = true, threads = 1, kernel = "direct", tile_rows = 2, block_rows = 2, block_columns = 32>}
    : (tensor<2x64xf32>, tensor<32x64xi8>, tensor<32x1xf32>) -> tensor<2x32xf32>
  func.return %out : tensor<2x32xf32>
}

// AVX2-NOT: zmm
// AVX2: vpmaddubsw {{.*}}ymm
// AVX2: vpmaddwd {{.*}}ymm
// AVX2-NOT: zmm

// AVX512: vpdpbusd {{.*}}zmm

// AVX-VNNI-NOT: zmm
// AVX-VNNI: {vex} vpdpbusd {{.*}}ymm
// AVX-VNNI-NOT: zmm

// NEON: sdot {{v[0-9]+}}.4s, {{v[0-9]+}}.16b

// NEON-NODOT-NOT: sdot
// NEON-NODOT: {{smull|smlal|mul.v[0-9]+.8h}}
// NEON-NODOT-NOT: sdot

// X86-64-NOT: ymm
// X86-64: pmaddwd {{.*}}xmm
// X86-64-NOT: ymm
