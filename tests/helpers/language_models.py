"""Small random language models, saved as transformers and as llama.cpp would save them."""

import copy
import json

import numpy as np
import pytest

ODD = {
    "vocab_size": 101,
    "hidden_size": 42,
    "intermediate_size": 77,
    "num_hidden_layers": 3,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 640,
    "rms_norm_eps": 1e-4,
    "eos_token_id": 2,
}
WHOLE_BLOCKS = ODD | {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 160}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 3}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5, "head_dim": 18},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": {"head_dim": 10, "num_attention_heads": 6, "num_key_value_heads": 2, "rope_parameters": YARN},
    "granite": GRANITE | {"attention_bias": True},
    "gemma3_text": {
        "head_dim": 10,
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 7,
        "final_logit_softcapping": 3.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "phi3": {"sliding_window": 9, "partial_rotary_factor": 0.75, "pad_token_id": 0},
    "smollm3": {
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 5,
        "pad_token_id": 0,
    },
    "granitemoe": GRANITE | EXPERTS | {"tie_word_embeddings": True},
    "mixtral": EXPERTS | {"sliding_window": 11},
    "qwen3_moe": {
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 19,
        "mlp_only_layers": [1],
    },
    "olmoe": {"num_experts": 7, "num_experts_per_tok": 3, "clip_qkv": 1.5},
    "gpt_oss": EXPERTS | {"head_dim": 10, "sliding_window": 5, "swiglu_limit": 1.5, "swiglu_alpha": 1.3},
    "qwen3_5_text": {
        "head_dim": 24,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 7,
        "linear_value_head_dim": 5,
    },
}


def extra(name):
    """A package of the extra `models`. The test is skipped without any of them."""
    return {one: pytest.importorskip(one) for one in ("gguf", "tokenizers", "jinja2", "huggingface_hub")}[
        name
    ]


def stock_model(family, sizes=ODD, **changes):
    """A model of transformers. No gain is 1 and no bias 0, so that leaving one out shows."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    # Its quicker experts refuse odd sizes.
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(sizes | FAMILIES[family] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    model.eval().requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.normal_(float("norm" in name), 0.2)
        if name.endswith(("A_log", "sinks")):  # states that last long and short, and sinks that matter
            weights.uniform_(-5, 3)
    return model


def stock_logits(model, ids):
    import torch

    return model(torch.tensor([list(ids)])).logits[0].numpy()


def random_ids(count, vocabulary=ODD["vocab_size"]):
    return np.random.default_rng(count).integers(vocabulary, size=count).tolist()


def random_llama(sizes=ODD):
    """Tensors by name, made without PyTorch."""
    width, wide, random = sizes["hidden_size"], sizes["intermediate_size"], np.random.default_rng(0)
    keys = width // sizes["num_attention_heads"] * sizes["num_key_value_heads"]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {f"self_attn.{n}_proj": [rows, width] for n, rows in zip("qkvo", (width, keys, keys, width))}
    experts = sizes.get("num_local_experts", 0)
    for at in [f"mlp.experts.{number}" for number in range(experts)] or ["mlp"]:
        layer |= {
            f"{at}.gate_proj": [wide, width],
            f"{at}.up_proj": [wide, width],
            f"{at}.down_proj": [width, wide],
        }
    if experts:
        layer["mlp.gate"] = [experts, width]
    table = [sizes["vocab_size"], width]
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": [width]}
    shapes |= {
        f"model.layers.{i}.{n}": s for i in range(sizes["num_hidden_layers"]) for n, s in layer.items()
    }
    return {f"{n}.weight": random.normal(len(s) == 1, 0.2, s).astype(np.float32) for n, s in shapes.items()}


def plain_logits(tensors, sizes, ids):
    """Llama and Mixtral as their papers give them, in float64, with no cache and none of our code."""
    w = {name.removesuffix(".weight"): array.astype(np.float64) for name, array in tensors.items()}
    heads, size = sizes["num_attention_heads"], sizes["hidden_size"] // sizes["num_attention_heads"]
    turns = np.exp(1j * np.outer(range(len(ids)), sizes["rope_theta"] ** (-np.arange(0, size, 2) / size)))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + sizes["rms_norm_eps"]) * w[name]

    def softmax(x):
        return np.exp(x - np.logaddexp.reduce(x, -1, keepdims=True))

    def mlp(h, at):
        gate = h @ w[f"{at}.gate_proj"].T
        return gate / (1 + np.exp(-gate)) * (h @ w[f"{at}.up_proj"].T) @ w[f"{at}.down_proj"].T

    x = w["model.embed_tokens"][ids]
    for at in (f"model.layers.{number}" for number in range(sizes["num_hidden_layers"])):
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (
            (h @ w[f"{at}.self_attn.{n}_proj"].T).reshape(len(ids), -1, size).swapaxes(0, 1) for n in "qkv"
        )
        q, k = ((y[..., : size // 2] + 1j * y[..., size // 2 :]) * turns for y in (q, k))
        k, v = (y.repeat(heads // len(y), 0) for y in (k, v))
        scores = np.where(np.tri(len(ids)), (q @ k.conj().mT).real / np.sqrt(size), -np.inf)
        x = x + np.hstack(softmax(scores) @ v) @ w[f"{at}.self_attn.o_proj"].T
        h = norm(x, f"{at}.post_attention_layernorm")
        if f"{at}.mlp.gate" in w:
            scores = h @ w[f"{at}.mlp.gate"].T
            least = np.sort(scores)[:, -sizes["num_experts_per_tok"], None]
            shares = softmax(np.where(scores >= least, scores, -np.inf))
            x = x + sum(share[:, None] * mlp(h, f"{at}.mlp.experts.{n}") for n, share in enumerate(shares.T))
        else:
            x = x + mlp(h, f"{at}.mlp")
    return norm(x, "model.norm") @ w["lm_head"].T


def save_folder(folder, tensors, sizes=ODD, **changes):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | changes))
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_gguf(path, tensors, sizes, kind="F32", family="llama", edit=None, **writer_options):
    """`edit(writer)` adds entries. Returns the tensors as the file holds them, dequantized."""
    gguf = extra("gguf")
    writer, held = gguf.GGUFWriter(path, family, **writer_options), {}
    heads = sizes["num_attention_heads"]
    head_size = sizes.get("head_dim") or sizes["hidden_size"] // heads
    writer.add_context_length(sizes["max_position_embeddings"])
    writer.add_block_count(sizes["num_hidden_layers"])
    writer.add_embedding_length(sizes["hidden_size"])
    writer.add_feed_forward_length(sizes["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(sizes["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_layer_norm_rms_eps(sizes["rms_norm_eps"])
    names = gguf.TensorNameMap(
        {"gemma3": gguf.MODEL_ARCH.GEMMA3, "phi3": gguf.MODEL_ARCH.PHI3}.get(family, gguf.MODEL_ARCH.QWEN3),
        sizes["num_hidden_layers"],
    )
    for name, array in tensors.items():
        stored_as = gguf.GGMLQuantizationType[kind if array.ndim > 1 and "gate_inp" not in name else "F32"]
        data = gguf.quantize(array, stored_as)
        held[name] = gguf.dequantize(data, stored_as)
        if family in ("llama", "granite", "granitemoe", "smollm3") and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, head_size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")) or name, data, raw_dtype=stored_as)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def letters_tokenizer():
    """One token for each letter and for the space, from id 3 on."""
    extra("tokenizers")
    from tokenizers import Tokenizer, decoders, models

    words = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz "]
    words += [f"[{i}]" for i in range(len(words), ODD["vocab_size"])]
    coder = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [], unk_token="<unk>"))
    coder.add_special_tokens(words[:3])
    coder.decoder = decoders.Fuse()
    return coder
