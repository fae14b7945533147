builtin.module attributes {sw.target = "avx2"} {
  func.func @main(%x: memref<3x40xf32> {sw.type = tensor<3x40xf32>}, %w: memref<24x40xi8> {sw.type = tensor<24x40xi8>}, %scales: memref<24x2xf32> {sw.type = tensor<24x2xf32>}) -> memref<3x24xf32> attributes {sw.loops} {
    %w_1 = memref.alloc() : memref<2x16x16xi32>
    %0 = arith.constant 2 : i32
    %1 = arith.constant 1 : i32
    simd.parallel %2 in %0 by %1 attributes {kernel = "pack", threads = 1 : i64} {
      %3 = arith.constant 0 : i32
      %4 = arith.constant 16 : i32
      %5 = arith.muli %2, %4 : i32
      %6 = arith.constant 8 : i32
      %7 = arith.constant 23 : i32
      %8 = arith.constant 3 : i32
      %9 = arith.constant 4 : i32
      %10 = arith.constant 5 : i32
      %11 = arith.constant 6 : i32
      %12 = arith.constant 7 : i32
      %13 = arith.constant 32 : i32
      %14 = arith.constant -32 : i32
      %15 = arith.constant 40 : i32
      %16 = arith.constant 256 : i32
      %17 = arith.muli %2, %16 : i32
      %18 = arith.constant 128 : i32
      scf.for %19 = %3 to %0 step %1 : i32 {
        %20 = arith.muli %19, %6 : i32
        %21 = arith.addi %5, %20 : i32
        %22 = arith.minsi %21, %7 : i32
        %23 = arith.addi %21, %1 : i32
        %24 = arith.minsi %23, %7 : i32
        %25 = arith.addi %21, %0 : i32
        %26 = arith.minsi %25, %7 : i32
        %27 = arith.addi %21, %8 : i32
        %28 = arith.minsi %27, %7 : i32
        %29 = arith.addi %21, %9 : i32
        %30 = arith.minsi %29, %7 : i32
        %31 = arith.addi %21, %10 : i32
        %32 = arith.minsi %31, %7 : i32
        %33 = arith.addi %21, %11 : i32
        %34 = arith.minsi %33, %7 : i32
        %35 = arith.addi %21, %12 : i32
        %36 = arith.minsi %35, %7 : i32
        %37 = arith.muli %22, %15 : i32
        %38 = arith.muli %24, %15 : i32
        %39 = arith.muli %26, %15 : i32
        %40 = arith.muli %28, %15 : i32
        %41 = arith.muli %30, %15 : i32
        %42 = arith.muli %32, %15 : i32
        %43 = arith.muli %34, %15 : i32
        %44 = arith.muli %36, %15 : i32
        %45 = arith.addi %17, %20 : i32
        scf.for %46 = %3 to %0 step %1 : i32 {
          %47 = arith.muli %46, %14 : i32
          %48 = arith.addi %47, %15 : i32
          %49 = arith.minsi %13, %48 : i32
          %50 = arith.muli %46, %13 : i32
          %51 = arith.addi %37, %50 : i32
          %52 = simd.gather %w[%51], %49, %1 : vector<32xi8>
          %53 = arith.addi %38, %50 : i32
          %54 = simd.gather %w[%53], %49, %1 : vector<32xi8>
          %55 = arith.addi %39, %50 : i32
          %56 = simd.gather %w[%55], %49, %1 : vector<32xi8>
          %57 = arith.addi %40, %50 : i32
          %58 = simd.gather %w[%57], %49, %1 : vector<32xi8>
          %59 = arith.addi %41, %50 : i32
          %60 = simd.gather %w[%59], %49, %1 : vector<32xi8>
          %61 = arith.addi %42, %50 : i32
          %62 = simd.gather %w[%61], %49, %1 : vector<32xi8>
          %63 = arith.addi %43, %50 : i32
          %64 = simd.gather %w[%63], %49, %1 : vector<32xi8>
          %65 = arith.addi %44, %50 : i32
          %66 = simd.gather %w[%65], %49, %1 : vector<32xi8>
          %67 = simd.bitcast %52 : vector<8xi32>
          %68 = simd.bitcast %54 : vector<8xi32>
          %69 = simd.bitcast %56 : vector<8xi32>
          %70 = simd.bitcast %58 : vector<8xi32>
          %71 = simd.bitcast %60 : vector<8xi32>
          %72 = simd.bitcast %62 : vector<8xi32>
          %73 = simd.bitcast %64 : vector<8xi32>
          %74 = simd.bitcast %66 : vector<8xi32>
          %75 = simd.shuffle %67, %68 {lanes = array<i64: 0, 8, 1, 9, 4, 12, 5, 13>} : vector<8xi32>
          %76 = simd.shuffle %69, %70 {lanes = array<i64: 0, 8, 1, 9, 4, 12, 5, 13>} : vector<8xi32>
          %77 = simd.shuffle %67, %68 {lanes = array<i64: 2, 10, 3, 11, 6, 14, 7, 15>} : vector<8xi32>
          %78 = simd.shuffle %69, %70 {lanes = array<i64: 2, 10, 3, 11, 6, 14, 7, 15>} : vector<8xi32>
          %79 = simd.shuffle %75, %76 {lanes = array<i64: 0, 1, 8, 9, 4, 5, 12, 13>} : vector<8xi32>
          %80 = simd.shuffle %75, %76 {lanes = array<i64: 2, 3, 10, 11, 6, 7, 14, 15>} : vector<8xi32>
          %81 = simd.shuffle %77, %78 {lanes = array<i64: 0, 1, 8, 9, 4, 5, 12, 13>} : vector<8xi32>
          %82 = simd.shuffle %77, %78 {lanes = array<i64: 2, 3, 10, 11, 6, 7, 14, 15>} : vector<8xi32>
          %83 = simd.shuffle %71, %72 {lanes = array<i64: 0, 8, 1, 9, 4, 12, 5, 13>} : vector<8xi32>
          %84 = simd.shuffle %73, %74 {lanes = array<i64: 0, 8, 1, 9, 4, 12, 5, 13>} : vector<8xi32>
          %85 = simd.shuffle %71, %72 {lanes = array<i64: 2, 10, 3, 11, 6, 14, 7, 15>} : vector<8xi32>
          %86 = simd.shuffle %73, %74 {lanes = array<i64: 2, 10, 3, 11, 6, 14, 7, 15>} : vector<8xi32>
          %87 = simd.shuffle %83, %84 {lanes = array<i64: 0, 1, 8, 9, 4, 5, 12, 13>} : vector<8xi32>
          %88 = simd.shuffle %83, %84 {lanes = array<i64: 2, 3, 10, 11, 6, 7, 14, 15>} : vector<8xi32>
          %89 = simd.shuffle %85, %86 {lanes = array<i64: 0, 1, 8, 9, 4, 5, 12, 13>} : vector<8xi32>
          %90 = simd.shuffle %85, %86 {lanes = array<i64: 2, 3, 10, 11, 6, 7, 14, 15>} : vector<8xi32>
          %91 = simd.shuffle %79, %87 {lanes = array<i64: 0, 1, 2, 3, 8, 9, 10, 11>} : vector<8xi32>
          %92 = simd.shuffle %79, %87 {lanes = array<i64: 4, 5, 6, 7, 12, 13, 14, 15>} : vector<8xi32>
          %93 = simd.shuffle %80, %88 {lanes = array<i64: 0, 1, 2, 3, 8, 9, 10, 11>} : vector<8xi32>
          %94 = simd.shuffle %80, %88 {lanes = array<i64: 4, 5, 6, 7, 12, 13, 14, 15>} : vector<8xi32>
          %95 = simd.shuffle %81, %89 {lanes = array<i64: 0, 1, 2, 3, 8, 9, 10, 11>} : vector<8xi32>
          %96 = simd.shuffle %81, %89 {lanes = array<i64: 4, 5, 6, 7, 12, 13, 14, 15>} : vector<8xi32>
          %97 = simd.shuffle %82, %90 {lanes = array<i64: 0, 1, 2, 3, 8, 9, 10, 11>} : vector<8xi32>
          %98 = simd.shuffle %82, %90 {lanes = array<i64: 4, 5, 6, 7, 12, 13, 14, 15>} : vector<8xi32>
          %99 = arith.muli %46, %18 : i32
          %100 = arith.addi %45, %99 : i32
          simd.store %w_1[%100], %91
          simd.store %w_1[%100 + 16], %93
          simd.store %w_1[%100 + 32], %95
          simd.store %w_1[%100 + 48], %97
          simd.store %w_1[%100 + 64], %92
          simd.store %w_1[%100 + 80], %94
          simd.store %w_1[%100 + 96], %96
          simd.store %w_1[%100 + 112], %98
        }
      }
    }
    %scales_1 = memref.alloc() : memref<2x2x16xf32>
    simd.parallel %101 in %0 by %1 attributes {kernel = "pack", threads = 1 : i64} {
      %102 = arith.constant 0 : i32
      %103 = arith.constant 16 : i32
      %104 = arith.muli %101, %103 : i32
      %105 = arith.constant 23 : i32
      %106 = arith.constant 32 : i32
      %107 = arith.muli %101, %106 : i32
      scf.for %108 = %102 to %103 step %1 : i32 {
        %109 = arith.addi %104, %108 : i32
        %110 = arith.minsi %109, %105 : i32
        %111 = arith.muli %110, %0 : i32
        %112 = arith.addi %107, %108 : i32
        scf.for %113 = %102 to %0 step %1 : i32 {
          %114 = arith.addi %111, %113 : i32
          %115 = simd.load %scales[%114] : vector<1xf32>
          %116 = arith.muli %113, %103 : i32
          %117 = arith.addi %112, %116 : i32
          simd.store %scales_1[%117], %115
        }
      }
    }
    %118 = memref.alloc() : memref<3x64xf32>
    %119 = arith.constant 3 : i32
    simd.parallel %120 in %119 by %1 attributes {kernel = "widen rows", threads = 1 : i64} {
      %121 = arith.constant 0 : i32
      %122 = arith.constant 32 : i32
      %123 = arith.constant -32 : i32
      %124 = arith.constant 40 : i32
      %125 = arith.constant 4 : i32
      %126 = arith.constant 8 : i32
      %127 = arith.constant -8 : i32
      %128 = arith.muli %120, %124 : i32
      %129 = arith.constant 64 : i32
      %130 = arith.muli %120, %129 : i32
      scf.for %131 = %121 to %0 step %1 : i32 {
        %132 = arith.muli %131, %123 : i32
        %133 = arith.addi %132, %124 : i32
        %134 = arith.minsi %122, %133 : i32
        %135 = arith.muli %131, %122 : i32
        %136 = arith.addi %128, %135 : i32
        %137 = arith.addi %130, %135 : i32
        scf.for %138 = %121 to %125 step %1 : i32 {
          %139 = arith.muli %138, %127 : i32
          %140 = arith.addi %134, %139 : i32
          %141 = arith.minsi %126, %140 : i32
          %142 = arith.muli %138, %126 : i32
          %143 = arith.addi %136, %142 : i32
          %144 = simd.gather %x[%143], %141, %1 : vector<8xf32>
          %145 = arith.addi %137, %142 : i32
          simd.store %118[%145], %144
        }
      }
    }
    %y = memref.alloc() : memref<3x24xf32>
    simd.parallel %146 in %1 by %1 attributes {kernel = "matmul", threads = 1 : i64} {
      %x_1 = memref.alloca() : memref<48x64xf32>
      %panel = memref.alloca() : memref<64x16xf32>
      %sums = memref.alloca() : memref<48x48xf32>
      %147 = arith.constant 0 : i32
      %148 = arith.constant 6 : i32
      %149 = arith.constant 0.000000e+00 : f32
      %150 = simd.splat %149 : vector<8xf32>
      %151 = arith.constant 48 : i32
      scf.for %152 = %147 to %148 step %1 : i32 {
        %153 = arith.muli %152, %151 : i32
        simd.store %sums[%153], %150
        simd.store %sums[%153 + 8], %150
        simd.store %sums[%153 + 16], %150
        simd.store %sums[%153 + 24], %150
      }
      %154 = arith.constant 64 : i32
      %155 = arith.constant 32 : i32
      scf.for %156 = %147 to %148 step %1 : i32 {
        %157 = arith.minsi %156, %0 : i32
        %158 = arith.muli %157, %154 : i32
        %159 = arith.muli %156, %154 : i32
        scf.for %160 = %147 to %0 step %1 : i32 {
          %161 = arith.muli %160, %155 : i32
          %162 = arith.addi %158, %161 : i32
          %163 = simd.load %118[%162] : vector<8xf32>
          %164 = arith.addi %159, %161 : i32
          simd.store %x_1[%164], %163
          %165 = simd.load %118[%162 + 8] : vector<8xf32>
          simd.store %x_1[%164 + 8], %165
          %166 = simd.load %118[%162 + 16] : vector<8xf32>
          simd.store %x_1[%164 + 16], %166
          %167 = simd.load %118[%162 + 24] : vector<8xf32>
          simd.store %x_1[%164 + 24], %167
        }
      }
      %168 = arith.constant 16 : i32
      %169 = arith.constant 5.96046448e-08 : f32
      %170 = simd.splat %169 : vector<8xf32>
      %171 = arith.constant 8 : i32
      %172 = arith.constant 256 : i32
      %173 = arith.constant 128 : i32
      %174 = simd.splat %147 : vector<8xi32>
      %175 = arith.constant 512 : i32
      %176 = arith.constant 4 : i32
      scf.for %177 = %147 to %0 step %1 : i32 {
        %178 = arith.muli %177, %155 : i32
        %179 = arith.muli %177, %172 : i32
        scf.for %180 = %147 to %0 step %1 : i32 {
          %181 = arith.muli %180, %168 : i32
          %182 = arith.addi %178, %181 : i32
          %183 = simd.load %scales_1[%182] : vector<8xf32>
          %184 = simd.mul %183, %170 : vector<8xf32>
          %185 = simd.load %scales_1[%182 + 8] : vector<8xf32>
          %186 = simd.mul %185, %170 : vector<8xf32>
          %187 = arith.muli %180, %173 : i32
          %188 = arith.addi %179, %187 : i32
          %189 = arith.muli %180, %175 : i32
          scf.for %190 = %147 to %171 step %1 : i32 {
            %191 = arith.muli %190, %168 : i32
            %192 = arith.addi %188, %191 : i32
            %193 = simd.load %w_1[%192] : vector<8xi32>
            %194 = simd.bitcast %193 : vector<32xi8>
            %195 = simd.bitcast %174 : vector<32xi8>
            %196 = simd.shuffle %194, %195 {lanes = array<i64: 32, 32, 32, 0, 32, 32, 32, 4, 32, 32, 32, 8, 32, 32, 32, 12, 32, 32, 32, 16, 32, 32, 32, 20, 32, 32, 32, 24, 32, 32, 32, 28>} : vector<32xi8>
            %197 = simd.bitcast %196 : vector<8xi32>
            %198 = simd.convert %197 : vector<8xf32>
            %199 = simd.mul %198, %184 : vector<8xf32>
            %200 = arith.muli %190, %154 : i32
            %201 = arith.addi %189, %200 : i32
            simd.store %panel[%201], %199
            %202 = simd.shuffle %194, %195 {lanes = array<i64: 32, 32, 32, 1, 32, 32, 32, 5, 32, 32, 32, 9, 32, 32, 32, 13, 32, 32, 32, 17, 32, 32, 32, 21, 32, 32, 32, 25, 32, 32, 32, 29>} : vector<32xi8>
            %203 = simd.bitcast %202 : vector<8xi32>
            %204 = simd.convert %203 : vector<8xf32>
            %205 = simd.mul %204, %184 : vector<8xf32>
            simd.store %panel[%201 + 16], %205
            %206 = simd.shuffle %194, %195 {lanes = array<i64: 32, 32, 32, 2, 32, 32, 32, 6, 32, 32, 32, 10, 32, 32, 32, 14, 32, 32, 32, 18, 32, 32, 32, 22, 32, 32, 32, 26, 32, 32, 32, 30>} : vector<32xi8>
            %207 = simd.bitcast %206 : vector<8xi32>
            %208 = simd.convert %207 : vector<8xf32>
            %209 = simd.mul %208, %184 : vector<8xf32>
            simd.store %panel[%201 + 32], %209
            %210 = simd.shuffle %194, %195 {lanes = array<i64: 32, 32, 32, 3, 32, 32, 32, 7, 32, 32, 32, 11, 32, 32, 32, 15, 32, 32, 32, 19, 32, 32, 32, 23, 32, 32, 32, 27, 32, 32, 32, 31>} : vector<32xi8>
            %211 = simd.bitcast %210 : vector<8xi32>
            %212 = simd.convert %211 : vector<8xf32>
            %213 = simd.mul %212, %184 : vector<8xf32>
            simd.store %panel[%201 + 48], %213
            %214 = simd.load %w_1[%192 + 8] : vector<8xi32>
            %215 = simd.bitcast %214 : vector<32xi8>
            %216 = simd.shuffle %215, %195 {lanes = array<i64: 32, 32, 32, 0, 32, 32, 32, 4, 32, 32, 32, 8, 32, 32, 32, 12, 32, 32, 32, 16, 32, 32, 32, 20, 32, 32, 32, 24, 32, 32, 32, 28>} : vector<32xi8>
            %217 = simd.bitcast %216 : vector<8xi32>
            %218 = simd.convert %217 : vector<8xf32>
            %219 = simd.mul %218, %186 : vector<8xf32>
            simd.store %panel[%201 + 8], %219
            %220 = simd.shuffle %215, %195 {lanes = array<i64: 32, 32, 32, 1, 32, 32, 32, 5, 32, 32, 32, 9, 32, 32, 32, 13, 32, 32, 32, 17, 32, 32, 32, 21, 32, 32, 32, 25, 32, 32, 32, 29>} : vector<32xi8>
            %221 = simd.bitcast %220 : vector<8xi32>
            %222 = simd.convert %221 : vector<8xf32>
            %223 = simd.mul %222, %186 : vector<8xf32>
            simd.store %panel[%201 + 24], %223
            %224 = simd.shuffle %215, %195 {lanes = array<i64: 32, 32, 32, 2, 32, 32, 32, 6, 32, 32, 32, 10, 32, 32, 32, 14, 32, 32, 32, 18, 32, 32, 32, 22, 32, 32, 32, 26, 32, 32, 32, 30>} : vector<32xi8>
            %225 = simd.bitcast %224 : vector<8xi32>
            %226 = simd.convert %225 : vector<8xf32>
            %227 = simd.mul %226, %186 : vector<8xf32>
            simd.store %panel[%201 + 40], %227
            %228 = simd.shuffle %215, %195 {lanes = array<i64: 32, 32, 32, 3, 32, 32, 32, 7, 32, 32, 32, 11, 32, 32, 32, 15, 32, 32, 32, 19, 32, 32, 32, 23, 32, 32, 32, 27, 32, 32, 32, 31>} : vector<32xi8>
            %229 = simd.bitcast %228 : vector<8xi32>
            %230 = simd.convert %229 : vector<8xf32>
            %231 = simd.mul %230, %186 : vector<8xf32>
            simd.store %panel[%201 + 56], %231
          }
        }
        %232, %233, %234, %235, %236, %237 = scf.for %238 = %147 to %168 step %1 iter_args(%239 = %150, %240 = %150, %241 = %150, %242 = %150, %243 = %150, %244 = %150) -> (vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>) : i32 {
          %245 = arith.muli %238, %154 : i32
          %246 = simd.load %panel[%245] : vector<8xf32>
          %247 = simd.load %panel[%245 + 8] : vector<8xf32>
          %248 = arith.muli %238, %176 : i32
          %249 = simd.load_splat %x_1[%248] : vector<8xf32>
          %250 = simd.fma %249, %246, %239 : vector<8xf32>
          %251 = simd.fma %249, %247, %240 : vector<8xf32>
          %252 = simd.load_splat %x_1[%248 + 64] : vector<8xf32>
          %253 = simd.fma %252, %246, %241 : vector<8xf32>
          %254 = simd.fma %252, %247, %242 : vector<8xf32>
          %255 = simd.load_splat %x_1[%248 + 128] : vector<8xf32>
          %256 = simd.fma %255, %246, %243 : vector<8xf32>
          %257 = simd.fma %255, %247, %244 : vector<8xf32>
          %258 = simd.load %panel[%245 + 16] : vector<8xf32>
          %259 = simd.load %panel[%245 + 24] : vector<8xf32>
          %260 = simd.load_splat %x_1[%248 + 1] : vector<8xf32>
          %261 = simd.fma %260, %258, %250 : vector<8xf32>
          %262 = simd.fma %260, %259, %251 : vector<8xf32>
          %263 = simd.load_splat %x_1[%248 + 65] : vector<8xf32>
          %264 = simd.fma %263, %258, %253 : vector<8xf32>
          %265 = simd.fma %263, %259, %254 : vector<8xf32>
          %266 = simd.load_splat %x_1[%248 + 129] : vector<8xf32>
          %267 = simd.fma %266, %258, %256 : vector<8xf32>
          %268 = simd.fma %266, %259, %257 : vector<8xf32>
          %269 = simd.load %panel[%245 + 32] : vector<8xf32>
          %270 = simd.load %panel[%245 + 40] : vector<8xf32>
          %271 = simd.load_splat %x_1[%248 + 2] : vector<8xf32>
          %272 = simd.fma %271, %269, %261 : vector<8xf32>
          %273 = simd.fma %271, %270, %262 : vector<8xf32>
          %274 = simd.load_splat %x_1[%248 + 66] : vector<8xf32>
          %275 = simd.fma %274, %269, %264 : vector<8xf32>
          %276 = simd.fma %274, %270, %265 : vector<8xf32>
          %277 = simd.load_splat %x_1[%248 + 130] : vector<8xf32>
          %278 = simd.fma %277, %269, %267 : vector<8xf32>
          %279 = simd.fma %277, %270, %268 : vector<8xf32>
          %280 = simd.load %panel[%245 + 48] : vector<8xf32>
          %281 = simd.load %panel[%245 + 56] : vector<8xf32>
          %282 = simd.load_splat %x_1[%248 + 3] : vector<8xf32>
          %283 = simd.fma %282, %280, %272 : vector<8xf32>
          %284 = simd.fma %282, %281, %273 : vector<8xf32>
          %285 = simd.load_splat %x_1[%248 + 67] : vector<8xf32>
          %286 = simd.fma %285, %280, %275 : vector<8xf32>
          %287 = simd.fma %285, %281, %276 : vector<8xf32>
          %288 = simd.load_splat %x_1[%248 + 131] : vector<8xf32>
          %289 = simd.fma %288, %280, %278 : vector<8xf32>
          %290 = simd.fma %288, %281, %279 : vector<8xf32>
          scf.yield %283, %284, %286, %287, %289, %290 : vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>, vector<8xf32>
        }
        %291 = arith.muli %177, %168 : i32
        %292 = simd.load %sums[%291] : vector<8xf32>
        %293 = simd.add %232, %292 : vector<8xf32>
        simd.store %sums[%291], %293
        %294 = simd.load %sums[%291 + 8] : vector<8xf32>
        %295 = simd.add %233, %294 : vector<8xf32>
        simd.store %sums[%291 + 8], %295
        %296 = simd.load %sums[%291 + 48] : vector<8xf32>
        %297 = simd.add %234, %296 : vector<8xf32>
        simd.store %sums[%291 + 48], %297
        %298 = simd.load %sums[%291 + 56] : vector<8xf32>
        %299 = simd.add %235, %298 : vector<8xf32>
        simd.store %sums[%291 + 56], %299
        %300 = simd.load %sums[%291 + 96] : vector<8xf32>
        %301 = simd.add %236, %300 : vector<8xf32>
        simd.store %sums[%291 + 96], %301
        %302 = simd.load %sums[%291 + 104] : vector<8xf32>
        %303 = simd.add %237, %302 : vector<8xf32>
        simd.store %sums[%291 + 104], %303
      }
      %304 = arith.constant 24 : i32
      scf.for %305 = %147 to %119 step %1 : i32 {
        %306 = arith.muli %305, %151 : i32
        %307 = simd.load %sums[%306] : vector<8xf32>
        %308 = arith.muli %305, %304 : i32
        simd.store %y[%308], %307
        %309 = simd.load %sums[%306 + 8] : vector<8xf32>
        simd.store %y[%308 + 8], %309
        %310 = simd.load %sums[%306 + 16] : vector<8xf32>
        simd.store %y[%308 + 16], %310
      }
    }
    func.return %y : memref<3x24xf32>
  }
}
