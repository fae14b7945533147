; The way in from C, for an exported program. runtime/export/entry.py fills in each $$name.

; The last call's arena, since fresh pages cost more than small kernels. Its size is in its word 7.
@kept_arena = internal global ptr null

@llvm.global_ctors = appending global [1 x { i32, ptr, ptr }] [{ i32, ptr, ptr } { i32 65535, ptr @at_load, ptr null }]

declare i32 @pthread_atfork(ptr, ptr, ptr)
declare i32 @posix_memalign(ptr, i64, i64)
declare void @free(ptr)

define internal void @at_load() {
  call i32 @pthread_atfork(ptr null, ptr null, ptr @${prefix}reset)
  ret void
}

; The checks' codes follow those that every export has.
define internal i32 @code_of(i64 %status) {
  %check = trunc i64 %status to i32
  %failure = add i32 %check, $last_own_code
  %is_fine = icmp eq i32 %check, 0
  %code = select i1 %is_fine, i32 0, i32 %failure
  ret i32 %code
}

define internal i32 @measure_for_c(ptr %frame) {
  %report = alloca [4 x i64]
  %status = call i64 @measure(ptr %frame, ptr %report)
  %code = call i32 @code_of(i64 %status)
  ret i32 %code
}

; Null if memory is short.
define internal ptr @take_arena(i64 %bytes) {
entry:
  %place = alloca ptr
  %kept = atomicrmw xchg ptr @kept_arena, ptr null acq_rel
  %is_none = icmp eq ptr %kept, null
  br i1 %is_none, label %allocate, label %compare
compare:
  %kept_size_at = getelementptr i64, ptr %kept, i64 7
  %kept_size = load i64, ptr %kept_size_at
  %suffices = icmp uge i64 %kept_size, %bytes
  br i1 %suffices, label %reuse, label %allocate
reuse:
  ret ptr %kept
allocate:
  call void @free(ptr %kept)
  %error = call i32 @posix_memalign(ptr %place, i64 $alignment, i64 %bytes)
  %has_failed = icmp ne i32 %error, 0
  br i1 %has_failed, label %fail, label %fresh
fresh:
  %arena = load ptr, ptr %place
  %size_at = getelementptr i64, ptr %arena, i64 7
  store i64 %bytes, ptr %size_at
  ret ptr %arena
fail:
  ret ptr null
}

define internal i32 @run_for_c(ptr %frame, ptr %pointers, ptr %arena_at) {
entry:
  %bytes_at = getelementptr i64, ptr %frame, i64 $ARENA_BYTES
  %bytes = load i64, ptr %bytes_at
  %arena = call ptr @take_arena(i64 %bytes)
  %is_short = icmp eq ptr %arena, null
  br i1 %is_short, label %fail, label %work
work:
  store ptr %arena, ptr %arena_at
  %status = call i64 @enter(ptr @run, ptr %frame, ptr %pointers)
  %is_small = icmp ule i64 %bytes, $kept_bytes
  br i1 %is_small, label %keep, label %done
keep:
  %displaced = atomicrmw xchg ptr @kept_arena, ptr %arena acq_rel
  br label %done
done:
  %spare = phi ptr [%arena, %work], [%displaced, %keep]
  call void @free(ptr %spare)
  %code = call i32 @code_of(i64 %status)
  ret i32 %code
fail:
  ret i32 $OUT_OF_MEMORY
}
