"""Every family of models: how its config.json becomes a `Config`, and what its files call things.

A GGUF file's entries are read by the same functions, under the names that config.json has for them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from shapewise.models.checkpoint import Config, Entries, Recurrence, Rope, Router, unsupported
from shapewise.models.rope import rope_of

_MAX_LAYERS = 1024
_QKV = ("q_proj", "k_proj", "v_proj")


class ModelFamily(NamedTuple):
    configure: Callable[[Entries], Config]
    classes: tuple[str, ...]
    """Those of transformers, less "ForCausalLM"."""
    defaults: Mapping[str, Any]
    """What transformers assumes where config.json is silent."""
    gguf: str | None = None
    """Its architecture in llama.cpp."""
    turns_neighbours: bool = False
    """Whether llama.cpp's RoPE pairs neighbours, so that its files reorder the rows of q and k."""
    names: Mapping[str, str] = {}
    """The parts of its tensors' names in a folder that differ from Llama's; see `TensorNames`."""
    gguf_names: Mapping[str, str] = {}


def _plain(entries: Entries, ropes: Sequence[Rope | None] = ()) -> Config:
    """What the families share."""
    entries.only("is_causal", True)
    entries.only("per_layer_config", {})
    entries.only("rope_interleaved", False)
    return Config(
        vocabulary=entries.size("vocab_size"),
        width=entries.size("hidden_size"),
        mlp_width=entries.size("intermediate_size"),
        heads=entries.size("num_attention_heads"),
        kv_heads=entries.size("num_key_value_heads", entries.size("num_attention_heads")),
        head_size=_head_size(entries),
        eps=entries.number("rms_norm_eps", 1e-6),
        context=entries.size("max_position_embeddings"),
        end_ids=entries.ids("eos_token_id"),
        windows=(None,) * len(_layers(entries)),
        ropes=tuple(ropes) or (_rope(entries),) * len(_layers(entries)),
        routers=(None,) * len(_layers(entries)),
        recurrences=(None,) * len(_layers(entries)),
        activation=entries.only("hidden_act", "silu", "swish", "gelu_pytorch_tanh", what="the activation"),
    )


def _layers(entries: Entries) -> range:
    return range(entries.size("num_hidden_layers", most=_MAX_LAYERS))


def _head_size(entries: Entries) -> int:
    return entries.size("head_dim", entries.size("hidden_size") // entries.size("num_attention_heads"))


def _rope_parameters(entries: Entries) -> dict[str, Any]:
    """Older configs call them `rope_scaling`, and keep some at the top level."""
    given = entries.get("rope_scaling") or entries.get("rope_parameters") or {}
    parameters = {key: entries.get(key) for key in ("rope_theta", "partial_rotary_factor")} | given
    if trained := entries.get("original_max_position_embeddings"):
        parameters["original_max_position_embeddings"] = trained
    return parameters


def _partial_rope(entries: Entries, parameters: Mapping[str, Any]) -> Rope:
    turned = int(_head_size(entries) * min(1, Entries(parameters).number("partial_rotary_factor", 1)))
    return rope_of(parameters, turned, entries.size("max_position_embeddings"))


def _rope(entries: Entries, parameters: Mapping[str, Any] | None = None) -> Rope:
    parameters = parameters or _rope_parameters(entries)
    Entries(parameters).only("partial_rotary_factor", 1)
    return rope_of(parameters, _head_size(entries), entries.size("max_position_embeddings"))


def _window(entries: Entries) -> int | None:
    return entries.size("sliding_window") if entries.get("sliding_window") else None


def _are_of_kind(entries: Entries, wanted: str, by_default: Callable[[int], bool]) -> list[bool]:
    """For each layer, whether it is of the family's other kind than full attention."""
    layers, kinds = _layers(entries), ("full_attention", wanted)
    named = entries.each("layer_types", len(layers), [kinds[by_default(layer)] for layer in layers])
    if others := [kind for kind in named if kind not in kinds]:
        raise unsupported("the kind of layer", others[0], *kinds)
    return [kind == wanted for kind in named]


def _windows(entries: Entries, by_default: Callable[[int], bool]) -> tuple[int | None, ...]:
    sliding = _are_of_kind(entries, "sliding_attention", by_default)
    return tuple(_window(entries) if slides else None for slides in sliding)


def _attention_biases(entries: Entries) -> tuple[str, ...]:
    return (*_QKV, "o_proj") if entries.get("attention_bias") else ()


def _routers(entries: Entries, width_key: str, normalizes: bool) -> tuple[Router, ...]:
    entries.only("scoring_func", "softmax", what="the router")
    experts = entries.size("num_local_experts" if entries.get("num_local_experts") else "num_experts")
    router = Router(experts, entries.size("num_experts_per_tok"), entries.size(width_key), bool(normalizes))
    return (router,) * len(_layers(entries))


def llama(entries: Entries) -> Config:
    mlp_biases = ("gate_proj", "up_proj", "down_proj") if entries.get("mlp_bias") else ()
    return replace(_plain(entries), biases=_attention_biases(entries) + mlp_biases)


def mistral(entries: Entries) -> Config:
    return replace(_plain(entries), windows=_windows(entries, lambda layer: True))


def mixtral(entries: Entries) -> Config:
    windows = (_window(entries),) * len(_layers(entries))
    return replace(_plain(entries), windows=windows, routers=_routers(entries, "intermediate_size", True))


def qwen2(entries: Entries) -> Config:
    config, first = replace(_plain(entries), biases=_QKV), entries.get("max_window_layers", 28)
    windows = _windows(entries, lambda layer: layer >= first)
    return replace(config, windows=windows) if entries.get("use_sliding_window") else config


def qwen3(entries: Entries) -> Config:
    return replace(qwen2(entries), biases=_attention_biases(entries), qk_norm="each head")


def qwen3_moe(entries: Entries) -> Config:
    dense, step = entries.ids("mlp_only_layers"), entries.size("decoder_sparse_step", 1)
    routers = _routers(entries, "moe_intermediate_size", entries.get("norm_topk_prob"))
    return replace(
        qwen3(entries),
        windows=(_window(entries) if entries.get("use_sliding_window") else None,) * len(routers),
        routers=tuple(None if i in dense or (i + 1) % step else router for i, router in enumerate(routers)),
    )


def qwen3_5(entries: Entries) -> Config:
    """Text has one position for all three sections of its RoPE, which is then the plain one."""
    sizes = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    key_heads, heads, key_size, value_size, taps = (entries.size(f"linear_{key}") for key in sizes)
    recurrence = Recurrence(key_heads, heads, key_size, value_size, taps)
    rope = _partial_rope(entries, _rope_parameters(entries))
    period = entries.size("full_attention_interval", 4)
    recurs = _are_of_kind(entries, "linear_attention", lambda layer: bool((layer + 1) % period))
    entries.only("hidden_act", "silu", "swish", what="the activation")
    return replace(
        _plain(entries, [None if does else rope for does in recurs]),
        recurrences=tuple(recurrence if does else None for does in recurs),
        biases=_attention_biases(entries),
        qk_norm="each head",
        gates_attention=True,
        gain_offset=1,
    )


def olmoe(entries: Entries) -> Config:
    return replace(
        _plain(entries),
        biases=_attention_biases(entries),
        qk_norm="all heads",
        qkv_clip=entries.optional_number("clip_qkv"),
        routers=_routers(entries, "intermediate_size", entries.get("norm_topk_prob")),
    )


def granite(entries: Entries) -> Config:
    return replace(
        llama(entries),
        embedding_scale=entries.number("embedding_multiplier", 1),
        attention_scale=entries.optional_number("attention_multiplier"),
        residual_scale=entries.number("residual_multiplier", 1),
        logit_scale=1 / entries.number("logits_scaling", 1),
    )


def granite_moe(entries: Entries) -> Config:
    return replace(granite(entries), routers=_routers(entries, "intermediate_size", True))


def smollm3(entries: Entries) -> Config:
    layers, period = _layers(entries), entries.size("no_rope_layer_interval", 4)
    turns = entries.each("no_rope_layers", len(layers), [(layer + 1) % period for layer in layers])
    config, slides = llama(entries), entries.get("use_sliding_window")
    return replace(
        config,
        ropes=tuple(rope if does else None for rope, does in zip(config.ropes, turns)),
        windows=_windows(entries, lambda layer: bool(slides and not turns[layer])),
    )


def phi3(entries: Entries) -> Config:
    parameters = _rope_parameters(entries)
    if (parameters.get("rope_type") or parameters.get("type")) in ("su", "yarn"):
        parameters["rope_type"] = "longrope"  # under its earlier names
    ropes = [_partial_rope(entries, parameters)] * len(_layers(entries))
    return replace(_plain(entries, ropes), windows=(_window(entries),) * len(ropes))


def gemma3(entries: Entries) -> Config:
    entries.only("use_bidirectional_attention", False)
    entries.only("attn_logit_softcapping", None)

    def rope(kind: str, base_key: str, scaling: Mapping[str, Any]) -> Rope:
        given = entries.get("rope_parameters", {}).get(kind) or {}
        return _rope(entries, {"rope_theta": entries.get(base_key), **given, **scaling})

    near = rope("sliding_attention", "rope_local_base_freq", {})
    far = rope("full_attention", "rope_theta", entries.get("rope_scaling", {}))
    period = entries.size("sliding_window_pattern", 6)
    sliding = _are_of_kind(
        entries, "sliding_attention", lambda i: bool(_window(entries) and (i + 1) % period)
    )
    return replace(
        _plain(entries, [near if slides else far for slides in sliding]),
        windows=tuple(_window(entries) if slides else None for slides in sliding),
        activation=entries.only("hidden_activation", "gelu_pytorch_tanh", "silu", what="the activation"),
        biases=_attention_biases(entries),
        qk_norm="each head",
        norms_outputs=True,
        gain_offset=1,
        embedding_scale=entries.size("hidden_size") ** 0.5,
        attention_scale=entries.number("query_pre_attn_scalar", _head_size(entries)) ** -0.5,
        logit_cap=entries.optional_number("final_logit_softcapping"),
    )


def gpt_oss(entries: Entries) -> Config:
    parameters = _rope_parameters(entries)
    if not entries.get("rope_scaling") and entries.get("rope_parameters") is None:
        parameters.update(rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096)
    return replace(
        _plain(entries, [_rope(entries, parameters)] * len(_layers(entries))),
        windows=_windows(entries, lambda layer: layer % 2 == 0),
        routers=_routers(entries, "intermediate_size", True),
        biases=(*_attention_biases(entries), "gate", "gate_proj", "up_proj", "down_proj"),
        has_sinks=True,
        clamped_swiglu=(entries.number("swiglu_alpha", 1.702), entries.number("swiglu_limit", 7)),
    )


_LLAMA: dict[str, Any] = {"max_position_embeddings": 2048, "rope_theta": 1e4}
_MISTRAL = dict(_LLAMA, max_position_embeddings=131072, num_key_value_heads=8, sliding_window=4096)
_MIXTRAL = dict(_MISTRAL, rope_theta=1e6, rms_norm_eps=1e-5, sliding_window=None, num_experts_per_tok=2)
_QWEN = dict(_LLAMA, max_position_embeddings=32768, num_key_value_heads=32, sliding_window=4096)
_QWEN3_5 = dict(_QWEN, num_attention_heads=16, num_key_value_heads=4, head_dim=256)
_QWEN3_5.update(linear_num_key_heads=16, linear_num_value_heads=32, linear_conv_kernel_dim=4)
_QWEN3_5.update(linear_key_head_dim=128, linear_value_head_dim=128, partial_rotary_factor=0.25)
_OLMOE = dict(_LLAMA, max_position_embeddings=4096, rms_norm_eps=1e-5, num_experts_per_tok=8)
_GRANITE = dict(_LLAMA, attention_multiplier=1, num_experts_per_tok=2)
_SMOLLM3 = dict(_QWEN, rope_theta=2e6, num_key_value_heads=4, sliding_window=None, tie_word_embeddings=True)
_PHI3 = dict(_LLAMA, max_position_embeddings=4096, original_max_position_embeddings=4096, rms_norm_eps=1e-5)
_GEMMA3 = dict(_MISTRAL, vocab_size=262208, num_attention_heads=8, num_key_value_heads=4, head_dim=256)
_GEMMA3.update(rope_theta=1e6, rope_local_base_freq=1e4, query_pre_attn_scalar=256, tie_word_embeddings=True)
_GPT_OSS = dict(_MISTRAL, rope_theta=1.5e5, rms_norm_eps=1e-5, head_dim=64, sliding_window=128)
_GPT_OSS.update(attention_bias=True, num_experts_per_tok=4)
_MIXTRAL_NAMES = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_GRANITE_NAMES = {"block_sparse_moe": "mlp", "router": "gate", "router.layer": "gate"}
_GRANITE_NAMES |= {"input_linear": "experts.gate_up_proj", "output_linear": "experts.down_proj"}
_GEMMA3_NAMES = {
    "post_attention_layernorm": "attention_output_norm",
    "pre_feedforward_layernorm": "post_attention_layernorm",
    "post_feedforward_layernorm": "mlp_output_norm",
}
_GPT_OSS_NAMES = {"router": "gate", "sinks": "sinks.weight"} | {
    f"{matrix}{theirs}": f"{matrix}.{ours}"
    for matrix in ("gate_up_proj", "down_proj")
    for theirs, ours in (("_bias", "bias"), ("", "weight"), ("_blocks", "weight"))
}
_NORM_BEFORE_MLP = {"post_attention_norm": "post_attention_layernorm"}
_QWEN3_5_NAMES = {name: f"{name}.weight" for name in ("A_log", "dt_bias")}
_QWEN3_5_GGUF = _NORM_BEFORE_MLP | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A.weight",
    "ssm_dt.bias": "linear_attn.dt_bias.weight",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}

FAMILIES = {
    "llama": ModelFamily(llama, ("Llama",), _LLAMA),
    "mistral": ModelFamily(mistral, ("Mistral", "Ministral"), _MISTRAL, "llama", True),
    "ministral": ModelFamily(mistral, ("Mistral", "Ministral"), _MISTRAL),
    "mixtral": ModelFamily(mixtral, ("Mixtral",), _MIXTRAL, None, True, _MIXTRAL_NAMES),
    "qwen2": ModelFamily(qwen2, ("Qwen2",), _QWEN, "qwen2"),
    "qwen3": ModelFamily(qwen3, ("Qwen3",), _QWEN | {"head_dim": 128}, "qwen3"),
    "qwen3_moe": ModelFamily(qwen3_moe, ("Qwen3Moe",), _QWEN | {"num_key_value_heads": 4}, "qwen3moe"),
    "qwen3_5_text": ModelFamily(
        qwen3_5, ("Qwen3_5",), _QWEN3_5, "qwen35", False, _QWEN3_5_NAMES, _QWEN3_5_GGUF
    ),
    "olmoe": ModelFamily(olmoe, ("Olmoe",), _OLMOE, "olmoe"),
    "granite": ModelFamily(granite, ("Granite",), _GRANITE, "granite", True),
    "granitemoe": ModelFamily(granite_moe, ("GraniteMoe",), _GRANITE, "granitemoe", True, _GRANITE_NAMES),
    "smollm3": ModelFamily(smollm3, ("SmolLM3",), _SMOLLM3, "smollm3", True),
    "phi3": ModelFamily(phi3, ("Phi3",), _PHI3, "phi3", gguf_names={"ffn_up": "mlp.gate_up_proj"}),
    "gemma3_text": ModelFamily(gemma3, ("Gemma3",), _GEMMA3, "gemma3", names=_GEMMA3_NAMES),
    "gpt_oss": ModelFamily(
        gpt_oss, ("GptOss",), _GPT_OSS, "gpt-oss", False, _GPT_OSS_NAMES, _NORM_BEFORE_MLP
    ),
}
"""By `model_type`."""
