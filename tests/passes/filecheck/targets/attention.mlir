// RUN: shapewise opt %s -p sw-pipeline -t asm --target avx2 | filecheck %s --check-prefix AVX2
// RUN: shapewise opt %s -p sw-pipeline -t asm --target avx512 | filecheck %s --check-prefix AVX512
// RUN: shapewise opt %s -p sw-pipeline -t asm --target neon | filecheck %s --check-prefix NEON
// RUN: shapewise opt %s -p sw-pipeline -t asm --target x86-64 | filecheck %s --check-prefix X86-64

// Attention uses each target's widest multiply-add and its own f16 conversion, and calls no library.
func.func @main(%q: tensor<1x1x32x16xf16>, %k: tensor<1x1x32x16xf16>, %v: tensor<1x1x32x16xf16>) -> tensor<1x1x32x16xf16> {
  %out = sw.attention %q, %k, %v {plan = #sw.plan<fused = true, threads = 1, kernel = "queries", tile_rows = 16, block_rows = 32, block_columns = 32>}
    : (tensor<1x1x32x16xf16>, tensor<1x1x32x16xf16>, tensor<1x1x32x16xf16>) -> tensor<1x1x32x16xf16>
  func.return %out : tensor<1x1x32x16xf16>
}

// AVX2-NOT: zmm
// AVX2: vcvtph2ps {{.*}}ymm
// AVX2: {{vfmadd...ps.*ymm}}
// AVX2-NOT: {{zmm|exp2?f}}
// AVX2: vcvtps2ph {{.*}}ymm

// AVX512: vcvtph2ps {{.*}}zmm
// AVX512: {{vfmadd...ps.*zmm}}
// AVX512-NOT: {{exp2?f}}
// AVX512: vcvtps2ph {{.*}}zmm

// NEON: fcvtl {{v[0-9]+}}.4s
// NEON: fmla {{v[0-9]+}}.4s
// NEON-NOT: {{exp2?f}}
// NEON: fcvtn {{v[0-9]+}}.4h

// X86-64-NOT: {{ymm|vfmadd|vcvt|hfsf2}}
// X86-64: mulps {{.*}}xmm
// X86-64-NOT: {{ymm|vfmadd|vcvt|exp2?f|hfsf2|sfhf2}}
