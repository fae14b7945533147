; What the pool needs of Linux.

declare i32 @sched_getcpu()
declare i32 @sched_getaffinity(i32, i64, ptr)
declare i32 @sched_setaffinity(i32, i64, ptr)

@monotonic_clock = internal constant i32 1

define internal i32 @current_cpu() alwaysinline {
  %cpu = call i32 @sched_getcpu()
  ret i32 %cpu
}

; If this thread runs on that CPU, moves it to another that it may use. Its affinity ends as it was.
define internal void @leave_cpu(i32 %cpu) {
entry:
  %mask = alloca [16 x i64]
  %own = call i32 @sched_getcpu()
  %is_same = icmp eq i32 %own, %cpu
  %is_in_mask = icmp ult i32 %cpu, 1024
  %must_leave = and i1 %is_same, %is_in_mask
  br i1 %must_leave, label %ask, label %done
ask:
  %status = call i32 @sched_getaffinity(i32 0, i64 128, ptr %mask)
  %is_known = icmp eq i32 %status, 0
  br i1 %is_known, label %move, label %done
move:
  %index = lshr i32 %cpu, 3
  %shift = and i32 %cpu, 7
  %short_shift = trunc i32 %shift to i8
  %bit = shl i8 1, %short_shift
  %other_bits = xor i8 %bit, -1
  %byte_at = getelementptr i8, ptr %mask, i32 %index
  %byte = load i8, ptr %byte_at
  %without = and i8 %byte, %other_bits
  store i8 %without, ptr %byte_at
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %mask)
  store i8 %byte, ptr %byte_at
  call i32 @sched_setaffinity(i32 0, i64 128, ptr %mask)
  br label %done
done:
  ret void
}
