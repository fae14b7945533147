; The way in from Python. pool.py fills in each $$name.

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
  %status = call i64 @enter(ptr %entry_point, ptr %frame, ptr %pointers)
  ret i64 %status
}
