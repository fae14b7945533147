; The thread pool. pool.py fills in each $$name.
;
; A caller publishes one job by offering seats, works on it too, then withdraws the seats that are
; left. So it never waits for a worker to wake. A second caller, finding the pool busy, works alone.
;
; Each seat has a run of adjacent tasks, so that its thread streams through memory and claims them
; undisturbed. Whoever has finished a run helps with the next one.
;
; Waking a worker costs the caller several microseconds, and the worker comes tens of them later. So
; sleepers are left asleep for a job that was brief last time, until such jobs add up.
;
; Linux may wake a worker on its caller's CPU, and leave the two to take turns there for seconds while
; another CPU is idle. So a worker that finds itself there moves.

; kernel, closure, grain, scratch, scratch bytes a thread, runs
%Job = type { ptr, ptr, i64, ptr, i64, i64 }
; next task, end; CPUs fetch cache lines in pairs
%Run = type { i64, i64, [14 x i64] }

; The seats share a cache line with their job, so that a worker gets both at once.
@offer = internal global { i64, %Job } zeroinitializer, align 128
@runs = internal global [$max_threads x %Run] zeroinitializer, align 128
@finished = internal global i64 0, align 128
@busy = internal global i64 0, align 128
@workers = internal global i64 0
@sleepers = internal global i64 0, align 128
; Of the jobs that found workers asleep: the hashes of the brief ones, when the last ended, and the
; time that they have taken since the last pause.
@brief_jobs = internal global [64 x i64] zeroinitializer, align 128
@last_end = internal global i64 0
@burst = internal global i64 0
@callers_cpu = internal global i32 -1, align 128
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

; For the child of a fork, which inherits this state but no worker.
define $linkage void @${prefix}reset() {
  store i64 0, ptr @offer
  store i64 0, ptr @busy
  store i64 0, ptr @workers
  store i64 0, ptr @sleepers
  ret void
}

define internal i64 @nanoseconds() {
  %time = alloca { i64, i64 }
  %clock = load i32, ptr @monotonic_clock
  call i32 @clock_gettime(i32 %clock, ptr %time)
  %parts = load { i64, i64 }, ptr %time
  %seconds = extractvalue { i64, i64 } %parts, 0
  %rest = extractvalue { i64, i64 } %parts, 1
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %rest
  ret i64 %now
}

; One step of a busy wait. Now and then it offers the core to whoever else wants it.
define internal i1 @relax(i64 %spins) alwaysinline {
  call void @pause()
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
  %job = load %Job, ptr getelementptr (i64, ptr @offer, i64 1)
  %kernel = extractvalue %Job %job, 0
  %closure = extractvalue %Job %job, 1
  %grain = extractvalue %Job %job, 2
  %all_scratch = extractvalue %Job %job, 3
  %scratch_bytes = extractvalue %Job %job, 4
  %runs = extractvalue %Job %job, 5
  %offset = mul i64 %seat, %scratch_bytes
  %scratch = getelementptr i8, ptr %all_scratch, i64 %offset
  br label %enter
enter:
  %run = phi i64 [%seat, %entry], [%next_run, %leave]
  %next_at = getelementptr %Run, ptr @runs, i64 %run, i32 0
  %end_at = getelementptr %Run, ptr @runs, i64 %run, i32 1
  br label %claim
claim:
  %first = atomicrmw add ptr %next_at, i64 %grain monotonic
  %end = load i64, ptr %end_at
  %has_task = icmp slt i64 %first, %end
  br i1 %has_task, label %work, label %leave
work:
  %limit = add i64 %first, %grain
  %last = call i64 @llvm.smin.i64(i64 %limit, i64 %end)
  call void %kernel(ptr %closure, i64 %first, i64 %last, ptr %scratch)
  br label %claim
leave:
  %following = add i64 %run, 1
  %wraps = icmp eq i64 %following, %runs
  %next_run = select i1 %wraps, i64 0, i64 %following
  %is_done = icmp eq i64 %next_run, %seat
  br i1 %is_done, label %done, label %enter
done:
  ret void
}

define internal void @sleep_until_offered() {
  call i32 @pthread_mutex_lock(ptr @mutex)
  store atomic i64 1, ptr @sleepers seq_cst, align 8
  %seats = load atomic i64, ptr @offer seq_cst, align 8
  %is_idle = icmp eq i64 %seats, 0
  br i1 %is_idle, label %wait, label %done
wait:
  call i32 @pthread_cond_wait(ptr @wakeup, ptr @mutex)
  br label %done
done:
  call i32 @pthread_mutex_unlock(ptr @mutex)
  ret void
}

define internal void @leave_caller() {
  %cpu = load atomic i32, ptr @callers_cpu monotonic, align 4
  call void @leave_cpu(i32 %cpu)
  ret void
}

; An idle worker spins for a quarter of the time that it has been awake, from 0.3 to 3 ms. That bridges
; the Python between two decoding steps, and costs little after a single call.
define internal ptr @worker(ptr %unused) {
entry:
  %mode = load i64, ptr @kernel_mode
  call i64 @swap_mode(i64 %mode)
  br label %awake
awake:
  call void @leave_caller()
  %woken = call i64 @nanoseconds()
  br label %idle
idle:
  %since = call i64 @nanoseconds()
  %time_awake = sub i64 %since, %woken
  %quarter = ashr i64 %time_awake, 2
  %long_enough = call i64 @llvm.smax.i64(i64 %quarter, i64 300000)
  %patience = call i64 @llvm.smin.i64(i64 %long_enough, i64 3000000)
  br label %look
look:
  %spins = phi i64 [0, %idle], [%more_spins, %spin], [%more_spins, %time], [%spins, %take]
  %seat = load atomic i64, ptr @offer monotonic, align 8
  %is_offered = icmp sgt i64 %seat, 0
  br i1 %is_offered, label %take, label %spin
take:
  %fewer = sub i64 %seat, 1
  %attempt = cmpxchg ptr @offer, i64 %seat, i64 %fewer acquire monotonic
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
  call void @leave_caller()
  %now = call i64 @nanoseconds()
  %waited = sub i64 %now, %since
  %is_tired = icmp sgt i64 %waited, %patience
  br i1 %is_tired, label %sleep, label %look
sleep:
  call void @sleep_until_offered()
  br label %awake
}

; A thread that cannot be started only leaves its seat empty.
define internal void @hire(i64 %wanted) {
entry:
  %thread = alloca i64
  %hired = load i64, ptr @workers
  %is_first = icmp eq i64 %hired, 0
  br i1 %is_first, label %set_up, label %count
set_up:
  call i32 @pthread_mutex_init(ptr @mutex, ptr null)
  call i32 @pthread_cond_init(ptr @wakeup, ptr null)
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

define $linkage void @${prefix}start_workers(i64 %wanted) {
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %start, label %done
start:
  call void @hire(i64 %wanted)
  store atomic i64 0, ptr @busy release, align 8
  br label %done
done:
  ret void
}

; The runs differ in length by one task at most.
define internal void @divide(i64 %tasks, i64 %runs) {
entry:
  %least = udiv i64 %tasks, %runs
  %longer_runs = urem i64 %tasks, %runs
  br label %next
next:
  %run = phi i64 [0, %entry], [%next_run, %next]
  %start = phi i64 [0, %entry], [%end, %next]
  %is_longer = icmp ult i64 %run, %longer_runs
  %extra = zext i1 %is_longer to i64
  %length = add i64 %least, %extra
  %end = add i64 %start, %length
  %next_at = getelementptr %Run, ptr @runs, i64 %run, i32 0
  %end_at = getelementptr %Run, ptr @runs, i64 %run, i32 1
  store i64 %start, ptr %next_at
  store i64 %end, ptr %end_at
  %next_run = add i64 %run, 1
  %has_more = icmp slt i64 %next_run, %runs
  br i1 %has_more, label %next, label %done
done:
  ret void
}

define internal void @finish(i64 %helpers) {
entry:
  call void @claim_tasks(i64 0)
  %empty_seats = atomicrmw xchg ptr @offer, i64 0 acq_rel
  %joined = sub i64 %helpers, %empty_seats
  br label %wait
wait:
  %spins = phi i64 [0, %entry], [%more_spins, %spin]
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

define internal i64 @hash(%Job %job, i64 %tasks) {
  %kernel = extractvalue %Job %job, 0
  %grain = extractvalue %Job %job, 2
  %address = ptrtoint ptr %kernel to i64
  %high_tasks = shl i64 %tasks, 40
  %high_grain = shl i64 %grain, 20
  %sizes = xor i64 %high_tasks, %high_grain
  %key = xor i64 %address, %sizes
  %hash = mul i64 %key, -7046029254386353131
  ret i64 %hash
}

; Brief is under 60 us. A pause is what a worker would not spin through. They add up at 150 us.
define internal void @finish_beside_sleepers(i64 %hash, i64 %helpers) {
entry:
  %start = call i64 @nanoseconds()
  %last_end = load i64, ptr @last_end
  %gap = sub i64 %start, %last_end
  %has_paused = icmp sgt i64 %gap, 300000
  %earlier = load i64, ptr @burst
  %burst = select i1 %has_paused, i64 0, i64 %earlier
  %slot = lshr i64 %hash, 58
  %known_at = getelementptr i64, ptr @brief_jobs, i64 %slot
  %known = load i64, ptr %known_at
  %was_brief = icmp eq i64 %known, %hash
  %is_early = icmp slt i64 %burst, 150000
  %lets_sleep = and i1 %was_brief, %is_early
  br i1 %lets_sleep, label %work, label %wake
wake:
  call i32 @pthread_mutex_lock(ptr @mutex)
  store atomic i64 0, ptr @sleepers monotonic, align 8
  call i32 @pthread_mutex_unlock(ptr @mutex)
  call i32 @pthread_cond_broadcast(ptr @wakeup)
  br label %work
work:
  call void @finish(i64 %helpers)
  %end = call i64 @nanoseconds()
  %elapsed = sub i64 %end, %start
  %longer_burst = add i64 %burst, %elapsed
  %is_brief = icmp slt i64 %elapsed, 60000
  %to_know = select i1 %is_brief, i64 %hash, i64 0
  store i64 %to_know, ptr %known_at
  store i64 %end, ptr @last_end
  store i64 %longer_burst, ptr @burst
  ret void
}

define internal void @share(%Job %job, i64 %tasks) {
entry:
  %runs = extractvalue %Job %job, 5
  %helpers = sub i64 %runs, 1
  %cpu = call i32 @current_cpu()
  store atomic i32 %cpu, ptr @callers_cpu monotonic, align 4
  call void @hire(i64 %helpers)
  call void @divide(i64 %tasks, i64 %runs)
  store %Job %job, ptr getelementptr (i64, ptr @offer, i64 1)
  store atomic i64 0, ptr @finished monotonic, align 8
  store atomic i64 %helpers, ptr @offer seq_cst, align 8
  %sleepers = load atomic i64, ptr @sleepers seq_cst, align 8
  %all_awake = icmp eq i64 %sleepers, 0
  br i1 %all_awake, label %awake, label %asleep
awake:
  call void @finish(i64 %helpers)
  ret void
asleep:
  %hash = call i64 @hash(%Job %job, i64 %tasks)
  call void @finish_beside_sleepers(i64 %hash, i64 %helpers)
  ret void
}

define internal void @dispatch(%Job %job, i64 %tasks) alwaysinline {
entry:
  %runs = extractvalue %Job %job, 5
  %wants_help = icmp sgt i64 %runs, 1
  br i1 %wants_help, label %ask, label %alone
ask:
  %was_busy = atomicrmw xchg ptr @busy, i64 1 acquire
  %is_free = icmp eq i64 %was_busy, 0
  br i1 %is_free, label %together, label %alone
together:
  call void @share(%Job %job, i64 %tasks)
  store atomic i64 0, ptr @busy release, align 8
  ret void
alone:
  %kernel = extractvalue %Job %job, 0
  %closure = extractvalue %Job %job, 1
  %scratch = extractvalue %Job %job, 3
  call void %kernel(ptr %closure, i64 0, i64 %tasks, ptr %scratch)
  ret void
}

; Runs kernel(closure, first, last, scratch) over all tasks. If the frame has TIMES, adds its nanoseconds,
; at least one, to times[number].
define $linkage void @${prefix}parallel(
    ptr %frame, ptr %arena, ptr %kernel, ptr %closure,
    i64 %tasks, i64 %any_grain, i64 %planned_threads, i64 %scratch_bytes, i64 %number) {
entry:
  %limit_at = getelementptr i64, ptr %frame, i64 $THREAD_LIMIT
  %times_at = getelementptr i64, ptr %frame, i64 $TIMES
  %offset_at = getelementptr i64, ptr %frame, i64 $SCRATCH
  %limit = load i64, ptr %limit_at
  %times = load ptr, ptr %times_at
  %offset = load i64, ptr %offset_at
  %scratch = getelementptr i8, ptr %arena, i64 %offset
  %grain = call i64 @llvm.smax.i64(i64 %any_grain, i64 1)
  %last_task = sub i64 %tasks, 1
  %last_claim = sdiv i64 %last_task, %grain
  %claims = add i64 %last_claim, 1
  %threads = call i64 @llvm.smin.i64(i64 %limit, i64 %planned_threads)
  %runs = call i64 @llvm.smin.i64(i64 %threads, i64 %claims)
  %job0 = insertvalue %Job poison, ptr %kernel, 0
  %job1 = insertvalue %Job %job0, ptr %closure, 1
  %job2 = insertvalue %Job %job1, i64 %grain, 2
  %job3 = insertvalue %Job %job2, ptr %scratch, 3
  %job4 = insertvalue %Job %job3, i64 %scratch_bytes, 4
  %job = insertvalue %Job %job4, i64 %runs, 5
  %is_untimed = icmp eq ptr %times, null
  br i1 %is_untimed, label %untimed, label %timed
untimed:
  call void @dispatch(%Job %job, i64 %tasks)
  ret void
timed:
  %start = call i64 @nanoseconds()
  call void @dispatch(%Job %job, i64 %tasks)
  %stop = call i64 @nanoseconds()
  %ticked = sub i64 %stop, %start
  %elapsed = call i64 @llvm.smax.i64(i64 %ticked, i64 1)
  %total = getelementptr i64, ptr %times, i64 %number
  atomicrmw add ptr %total, i64 %elapsed monotonic
  ret void
}

; Calls a program's `run` in the floating-point mode that the workers have, whatever the caller's is.
define internal i64 @enter(ptr %run, ptr %frame, ptr %pointers) {
  %mode = load i64, ptr @kernel_mode
  %callers_mode = call i64 @swap_mode(i64 %mode)
  %status = call i64 %run(ptr %frame, ptr %pointers, ptr @${prefix}parallel) noinline
  call i64 @swap_mode(i64 %callers_mode)
  ret i64 %status
}
