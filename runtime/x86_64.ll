; What the pool needs of an x86-64 CPU.

; Round to nearest, trap on nothing, and keep subnormal numbers.
@kernel_mode = internal constant i64 u0x1F80

define internal void @pause() alwaysinline {
  call void @llvm.x86.sse2.pause()
  ret void
}

; Sets this thread's floating-point mode, and returns the one that it had.
define internal i64 @swap_mode(i64 %mode) {
  %place = alloca i64
  store i64 0, ptr %place
  call void @llvm.x86.sse.stmxcsr(ptr %place)
  %before = load i64, ptr %place
  store i64 %mode, ptr %place
  call void @llvm.x86.sse.ldmxcsr(ptr %place)
  ret i64 %before
}
