"""The `simd` dialect: what loops need beyond scf, memref and arith.

Every memref is addressed as flat storage, by an element index from its first element, so that all
address arithmetic stands in the IR. Indices and counts may be i32 or i64.
"""

from xdsl.ir import Dialect

from shapewise.dialects.simd.base import INDEX_TYPES, PureOp, lanes_of
from shapewise.dialects.simd.memory import (
    AccessOp,
    GatherOp,
    LoadOp,
    LoadSplatOp,
    PrefetchOp,
    ScatterOp,
    StoreOp,
)
from shapewise.dialects.simd.program import CheckOp, DataOp, DimOp, ExtentOp, ParallelOp, StrideOp
from shapewise.dialects.simd.routines import CallOp, RoutineOp
from shapewise.dialects.simd.vectors import (
    CONVERSIONS,
    DOTS,
    AddOp,
    AndOp,
    AnyOp,
    BitcastOp,
    CompareOp,
    ConvertOp,
    DivOp,
    DotOp,
    FmaOp,
    IotaOp,
    LookUpOp,
    MaxOp,
    MinOp,
    MulOp,
    OrOp,
    RemOp,
    SelectOp,
    ShlOp,
    ShrSignedOp,
    ShrUnsignedOp,
    ShuffleOp,
    SplatOp,
    SqrtOp,
    SubOp,
    XorOp,
)

SIMD = Dialect(
    "simd",
    [
        *(LoadOp, LoadSplatOp, GatherOp, StoreOp, ScatterOp, PrefetchOp),
        *(AddOp, SubOp, MulOp, DivOp, RemOp, SqrtOp, FmaOp, MaxOp, MinOp),
        *(AndOp, OrOp, XorOp, ShlOp, ShrSignedOp, ShrUnsignedOp),
        *(CompareOp, AnyOp, SelectOp, SplatOp, IotaOp, ConvertOp, BitcastOp, ShuffleOp, LookUpOp, DotOp),
        *(DimOp, StrideOp, DataOp, CheckOp, ParallelOp, RoutineOp, CallOp),
    ],
    [],
)
