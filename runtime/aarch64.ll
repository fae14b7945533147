; What the pool needs of an AArch64 CPU.

; Round to nearest, trap on nothing, and keep subnormal numbers.
@kernel_mode = internal constant i64 0

define internal void @pause() alwaysinline {
  call void @llvm.aarch64.hint(i32 1)
  ret void
}

; Sets this thread's floating-point mode, and returns the one that it had.
define internal i64 @swap_mode(i64 %mode) {
  %before = call i64 @llvm.aarch64.get.fpcr()
  call void @llvm.aarch64.set.fpcr(i64 %mode)
  ret i64 %before
}
