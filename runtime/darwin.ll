; What the pool needs of macOS, which lets no thread choose its CPU.

@monotonic_clock = internal constant i32 6

define internal i32 @current_cpu() alwaysinline {
  ret i32 0
}

define internal void @leave_cpu(i32 %cpu) alwaysinline {
  ret void
}
