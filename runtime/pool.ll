; The thread pool, and the way in from Python. pool.py fills in each $$name.
;
; A caller publishes one job by offering seats, works on it too, then withdraws the seats that are
; left. So it never waits for a worker to wake. A second caller, finding the pool busy, works alone.

; kernel, closure, tasks, grain, scratch, scratch bytes a thread
%Job = type { ptr, ptr, i64, i64, ptr, i64 }

@job = internal global %Job zeroinitializer, align 64
@seats = internal global i64 0, align 64
@next_task = internal global i64 0, align 64
@finished = internal global i64 0, align 64
@busy = internal global i64 0, align 64
@workers = internal global i64 0
@sleepers = internal global i64 0, align 64
@mutex = internal global [128 x i8] zeroinitializer, align 64
@wakeup = internal global [128 x i8] zeroinitializer, align 64

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_mutex_init(ptr, ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_init(ptr, ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)
declare i32 @sched_yield()
declare i32 @clock_gettime(i32, ptr)
declare i64 @llvm.smin.i64(i64, i64)
declare i64 @llvm.smax.i64(i64, i64)

; Runs at load, and in the child of a fork, which inherits this state but no worker.
define void @reset() {
  store i64 0, ptr @seats
  store i64 0, ptr @busy
  store i64 0, ptr @workers
  store i64 0, ptr @sleepers
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
  ret void
}

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  call i32 @clock_gettime(i32 $monotonic_clock, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %rest = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

; One step of a busy wait. Now and then it offers the core to whoever else wants it.
define internal i1 @relax(i64 %spins) {
  call void asm sideeffect "$pause", ""()
  %phase = and i64 %spins, 255
  %is_due = icmp eq i64 %phase, 255
  br i1 %is_due, label %yield, label %done
yield:
  call i32 @sched_yield()
  br label %done
done:
  ret i1 %is_due
}

define internal void @claim_tasks(i64 %seat) {
entry:
  %job = load %Job, ptr @job
  %kernel = extractvalue %Job %job, 0
  %closure = extractvalue %Job %job, 1
  %tasks = extractvalue %Job %job, 2
  %grain = extractvalue %Job %job, 3
  %all_scratch = extractvalue %Job %job, 4
  %scratch_bytes = extractvalue %Job %job, 5
  %offset = mul i64 %seat, %scratch_bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  br label %claim
claim:
  %first = atomicrmw add ptr @next_task, i64 %grain monotonic
  %has_task = icmp slt i64 %first, %tasks
  br i1 %has_task, label %work, label %done
work:
  %end = add i64 %first, %grain
  %last = call i64 @llvm.smin.i64(i64 %end, i64 %tasks)
  call void %kernel(ptr %closure, i64 %first, i64 %last, ptr %scratch)
  br label %claim
done:
  ret void
}

define internal void @sleep_until_offered() {
  call i32 @pthread_mutex_lock(ptr @mutex)
  store atomic i64 1, ptr @sleepers seq_cst, align 8
  %seats = load atomic i64, ptr @seats seq_cst, align 8
  %is_idle = icmp eq i64 %seats, 0
  br i1 %is_idle, label %wait, label %done
wait:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %done
done:
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret void
}

define internal ptr @worker(ptr %unused) {
entry:
  br label %idle
idle:
  %since = call i64 @nanoseconds()
  br label %look
look:
  %spins = phi i64 [0, %idle], [%more_spins, %spin], [%more_spins, %time], [%spins, %take]
  %seat = load atomic i64, ptr @seats monotonic, align 8
  %is_offered = icmp sgt i64 %seat, 0
  br i1 %is_offered, label %take, label %spin
take:
  %fewer = sub i64 %seat, 1
  %attempt = cmpxchg ptr @seats, i64 %seat, i64 %fewer acquire monotonic
  %is_taken = extractvalue { i64, i1 } %attempt, 1
  br i1 %is_taken, label %work, label %look
work:
  call void @claim_tasks(i64 %seat)
  atomicrmw add ptr @finished, i64 1 release
  br label %idle
spin:
  %more_spins = add i64 %spins, 1
  %has_yielded = call i1 @relax(i64 %spins)
  br i1 %has_yielded, label %time, label %look
time:
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %is_tired = icmp sgt i64 %waited, $spin_nanoseconds
  br i1 %is_tired, label %sleep, label %look
sleep:
  call void @sleep_until_offered()
  br label %idle
}

; A thread that cannot be started only leaves its seat empty.
define internal void @hire(i64 %wanted) {
entry:
  %thread = alloca i64
  br label %count
count:
  %workers = load i64, ptr @workers
  %is_short = icmp slt i64 %workers, %wanted
  br i1 %is_short, label %start, label %done
start:
  call i32 @pthread_create(ptr %thread, ptr null, ptr @worker, ptr null)
  %more = add i64 %workers, 1
  store i64 %more, ptr @workers
  br label %count
done:
  ret void
}

define internal void @share(%Job %job, i64 %helpers) {
entry:
  call void @hire(i64 %helpers)
  store %Job %job, ptr @job
  store atomic i64 0, ptr @next_task monotonic, align 8
  store atomic i64 0, ptr @finished monotonic, align 8
  store atomic i64 %helpers, ptr @seats seq_cst, align 8
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %all_awake = icmp eq i64 %sleepers, 0
  br i1 %all_awake, label %work, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  store atomic i64 0, ptr @sleepers monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %work
work:
  call void @claim_tasks(i64 0)
  %empty_seats = atomicrmw xchg ptr @seats, i64 0 acq_rel
  %joined = sub i64 %helpers, %empty_seats
  br label %wait
wait:
  %spins = phi i64 [0, %work], [%more_spins, %spin]
  %finished = load atomic i64, ptr @finished acquire, align 8
  %is_done = icmp eq i64 %finished, %joined
  br i1 %is_done, label %done, label %spin
spin:
  %more_spins = add i64 %spins, 1
  call i1 @relax(i64 %spins)
  br label %wait
done:
  ret void
}

define internal void @dispatch(ptr %kernel, ptr %closure, i64 %tasks, i64 %any_grain, i64 %threads, ptr %scratch, i64 %scratch_bytes) {
entry:
  %grain = call i64 @llvm.smax.i64(i64 %any_grain, i64 1)
  %other_threads = sub i64 %threads, 1
  %last_task = sub i64 %tasks, 1
  %other_claims = sdiv i64 %last_task, %grain
  %helpers = call i64 @llvm.smin.i64(i64 %other_threads, i64 %other_claims)
  %wants_help = icmp sgt i64 %helpers, 0
  br i1 %wants_help, label %ask, label %alone
ask:
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %together, label %alone
together:
  %job0 = insertvalue %Job poison, ptr %kernel, 0
  %job1 = insertvalue %Job %job0, ptr %closure, 1
  %job2 = insertvalue %Job %job1, i64 %tasks, 2
  %job3 = insertvalue %Job %job2, i64 %grain, 3
  %job4 = insertvalue %Job %job3, ptr %scratch, 4
  %job = insertvalue %Job %job4, i64 %scratch_bytes, 5
  call void @share(%Job %job, i64 %helpers)
  store atomic i64 0, ptr @busy release, align 8
  ret void
alone:
  call void %kernel(ptr %closure, i64 0, i64 %tasks, ptr %scratch)
  ret void
}

; Runs kernel(closure, first, last, scratch) over all tasks. Given `times`, adds its nanoseconds to times[number].
define internal void @parallel(ptr %kernel, ptr %closure, i64 %tasks, i64 %grain, i64 %threads, ptr %scratch, i64 %scratch_bytes, ptr %times, i64 %number) {
entry:
  %is_untimed = icmp eq ptr %times, null
  br i1 %is_untimed, label %untimed, label %timed
untimed:
  call void @dispatch(ptr %kernel, ptr %closure, i64 %tasks, i64 %grain, i64 %threads, ptr %scratch, i64 %scratch_bytes)
  ret void
timed:
  %start = call i64 @nanoseconds()
  call void @dispatch(ptr %kernel, ptr %closure, i64 %tasks, i64 %grain, i64 %threads, ptr %scratch, i64 %scratch_bytes)
  %stop = call i64 @nanoseconds()
  %elapsed = sub i64 %stop, %start
  %total = getelementptr i64, ptr %times, i64 %number
  atomicrmw add ptr %total, i64 %elapsed monotonic
  ret void
}

; Calls the frame's entry with the data of a Python tuple of NumPy arrays. Asking each array for its
; address from Python would cost more than a tiny kernel does.
define i64 @call(ptr %frame, ptr %tuple) {
entry:
  %length_at = getelementptr i8, ptr %tuple, i64 $object_header
  %length = load i64, ptr %length_at
  %items = getelementptr i8, ptr %tuple, i64 $tuple_header
  %pointers = alloca ptr, i64 %length
  br label %unpack
unpack:
  %i = phi i64 [0, %entry], [%next, %unpack]
  %item_at = getelementptr ptr, ptr %items, i64 %i
  %array = load ptr, ptr %item_at
  %data_at = getelementptr i8, ptr %array, i64 $object_header
  %data = load ptr, ptr %data_at
  %pointer_at = getelementptr ptr, ptr %pointers, i64 %i
  store ptr %data, ptr %pointer_at
  %next = add i64 %i, 1
  %has_more = icmp slt i64 %next, %length
  br i1 %has_more, label %unpack, label %run
run:
  %entry_point = load ptr, ptr %frame
  %status = call i64 %entry_point(ptr %frame, ptr %pointers, ptr @parallel)
  ret i64 %status
}
