"""Batch, instance and group norms, and convolutions."""

from shapewise.dialects.errors import ShapewiseError
from shapewise.dialects.sizes import Dim
from shapewise.graph import channels
from shapewise.onnx.graph import OnnxNode
from shapewise.onnx.translation import ModelTranslation, Rule, Value, widened


def _batch_norm(t: ModelTranslation, node: OnnxNode, *operands: Value) -> tuple[Value, ...]:
    (x, gain, bias, *running), get = map(t.wide, operands), node.attributes.get
    mean, variance = channels.batch_statistics(x) if get("training_mode") else running
    y = channels.batch_norm(x, gain, bias, mean, variance, get("epsilon", 1e-5))
    if not get("training_mode"):
        return (y,)
    kept = get("momentum", 0.9)
    return y, *(old * kept + new * (1 - kept) for old, new in zip(running, (mean, variance)))


def _group_norm(t: ModelTranslation, node: OnnxNode, *operands: Value) -> Value:
    """Or InstanceNormalization, which has no `num_groups`."""
    x, *factors = map(t.wide, operands)
    groups = node.attributes.get("num_groups", x.shape[1])
    if groups < 1 or x.shape[1] % groups:
        raise ShapewiseError(f"{x.shape[1]} channels do not make {groups} groups")
    if node.opset < 21:  # they had one value for each group
        factors = [each.repeat(x.shape[1] // groups) for each in factors]
    gain, bias = factors
    return channels.group_norm(x, groups, gain, bias, node.attributes.get("epsilon", 1e-5))


def _same_pads(mode: bytes, length: Dim, size: int, stride: int, dilation: int) -> tuple[Dim, Dim]:
    """Those that give a window for each stride that begins within the input."""
    total = max((length - 1) // stride * stride + (size - 1) * dilation + 1 - length, 0)
    before = total // 2 if mode == b"SAME_UPPER" else total - total // 2
    return before, total - before


def _convolution(t: ModelTranslation, node: OnnxNode, x: Value, weights: Value, bias: Value = None) -> Value:
    get, kernel = node.attributes.get, weights.shape[2:]
    rank, groups, mode = len(kernel), get("group", 1), get("auto_pad", b"NOTSET")
    strides, dilations = get("strides", [1] * rank), get("dilations", [1] * rank)
    if min([groups, *strides, *dilations]) < 1 or min(given := get("pads", [0] * 2 * rank), default=0) < 0:
        raise ShapewiseError("group, strides and dilations must be positive, and pads not negative")
    if x.ndim != rank + 2 or x.shape[1] != weights.shape[1] * groups or weights.shape[0] % groups:
        raise ShapewiseError(f"weights {list(weights.shape)} in {groups} groups do not fit {list(x.shape)}")
    if mode in (b"SAME_UPPER", b"SAME_LOWER"):
        pads = [_same_pads(mode, *axis) for axis in zip(x.shape[2:], kernel, strides, dilations, strict=True)]
    elif mode in (b"NOTSET", b"VALID"):
        pads = list(zip(given[:rank], given[rank:], strict=True))
    else:
        raise ShapewiseError(f"the auto_pad {mode.decode()!r} is not one of ONNX's")
    return channels.convolution(t.wide(x), widened(weights), t.wide(bias), strides, pads, dilations, groups)


RULES: dict[str, Rule] = {
    "BatchNormalization": _batch_norm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "Conv": _convolution,
}
