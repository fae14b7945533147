"""Loads and stores of part of a vector, or across a stride. None touches a byte outside its lanes.

NumPy's arrays may be unaligned, so every access states an alignment of one.
"""

from shapewise.lowering.llvm.writer import Value, Writer, constant, counting, vector

# The slow way, out of line. It saves the registers that it uses, so its callers spill nothing.
_COPY = """define internal preserve_allcc void @copy.{t}(
    ptr %to, i64 %to_step, ptr %from, i64 %from_step, i64 %count) noinline nounwind {{
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %move]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %move, label %done
move:
  %read_at = mul i64 %i, %from_step
  %write_at = mul i64 %i, %to_step
  %source = getelementptr {t}, ptr %from, i64 %read_at
  %destination = getelementptr {t}, ptr %to, i64 %write_at
  %element = load volatile {t}, ptr %source, align 1
  store volatile {t} %element, ptr %destination, align 1
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}}"""
_SPILL = "  %lanes = alloca [512 x i8], align 8"
_ONE = constant("i64", 1)


def load(w: Writer, ir_type: str, pointer: Value) -> Value:
    return w.get(ir_type, f"load {ir_type}, {pointer}, align 1")


def store(w: Writer, value: Value, pointer: Value) -> None:
    w.do(f"store {value}, {pointer}, align 1")


def element_at(w: Writer, scalar: str, pointer: Value, index: Value) -> Value:
    return pointer if index.number == 0 else w.get("ptr", f"getelementptr {scalar}, {pointer}, {index}")


def _has_masks(w: Writer, scalar: str, stride: Value) -> bool:
    return stride.number == 1 and (w.has("avx512bw") or (w.has("avx2") and scalar in ("float", "i32")))


def _mask(w: Writer, count: Value, lanes: int) -> Value:
    bounded = w.intrinsic(
        "smax.i64", "i64", w.intrinsic("smin.i64", "i64", count, constant("i64", lanes)), constant("i64", 0)
    )
    return w.compare("icmp slt", counting("i32", range(lanes)), w.splat(w.resize(bounded, "i32"), lanes))


def _is_whole(w: Writer, count: Value, stride: Value, lanes: int) -> Value:
    return w.binary("and", w.compare("icmp sge", count, lanes), w.compare("icmp eq", stride, 1))


def _copy(w: Writer, scalar: str, lanes: int, count: Value, *ends: Value) -> None:
    # As integers, since the callee would save only the low half of a vector register that it used.
    bits = {"float": "i32", "double": "i64"}.get(scalar, scalar)
    w.declarations[_COPY.format(t=bits)] = None
    count = w.intrinsic("smin.i64", "i64", count, constant("i64", lanes))
    w.do(f"call preserve_allcc void @copy.{bits}({', '.join(map(str, ends))}, {count})")


def _spill(w: Writer) -> Value:
    if _SPILL not in w.prologue:
        w.prologue.append(_SPILL)
    return Value("ptr", "%lanes")


def _mangled(lanes: int, scalar: str) -> str:
    return f"v{lanes}{scalar.replace('float', 'f32').replace('double', 'f64')}.p0"


def gather(w: Writer, scalar: str, lanes: int, pointer: Value, count: Value, stride: Value) -> Value:
    result = zeros = constant(vector(lanes, scalar), 0)
    if count.number is not None and (stride.number is not None or count.number < 1):
        # A vector of one lane would trip an assertion in LLVM.
        if (used := min(count.number, lanes)) > 1 and stride.number == 1:
            part = load(w, vector(used, scalar), pointer)
            return w.shuffle(part, constant(part.type, 0), [min(lane, used) for lane in range(lanes)])
        for lane in range(used):
            element = load(
                w, scalar, element_at(w, scalar, pointer, constant("i64", lane * (stride.number or 0)))
            )
            result = w.get(result.type, f"insertelement {result}, {element}, i32 {lane}")
        return result
    if _has_masks(w, scalar, stride):
        return w.intrinsic(
            f"masked.load.{_mangled(lanes, scalar)}", zeros.type, pointer, _mask(w, count, lanes), zeros
        )
    with w.either(_is_whole(w, count, stride, lanes), is_likely=True) as branches:
        branches.give(load(w, zeros.type, pointer))
        store(w, zeros, spill := _spill(w))
        _copy(w, scalar, lanes, count, spill, _ONE, pointer, stride)
        branches.give(load(w, zeros.type, spill))
    return branches.results[0]


def scatter(w: Writer, scalar: str, value: Value, pointer: Value, count: Value, stride: Value) -> None:
    lanes = value.lanes
    if count.number is not None and (stride.number is not None or count.number < 1):
        if (used := min(count.number, lanes)) > 1 and stride.number == 1:
            store(w, w.shuffle(value, value, range(used)), pointer)
            return
        for lane in range(used):
            element = w.get(scalar, f"extractelement {value}, i32 {lane}")
            store(w, element, element_at(w, scalar, pointer, constant("i64", lane * (stride.number or 0))))
        return
    # A masked store is slow on some CPUs even when its mask is full.
    with w.either(_is_whole(w, count, stride, lanes), is_likely=True) as branches:
        store(w, value, pointer)
        branches.give()
        if _has_masks(w, scalar, stride):
            w.intrinsic(
                f"masked.store.{_mangled(lanes, scalar)}", "void", value, pointer, _mask(w, count, lanes)
            )
        else:
            store(w, value, spill := _spill(w))
            _copy(w, scalar, lanes, count, pointer, stride, spill, _ONE)
        branches.give()
