"""Small random language models, saved as transformers and as llama.cpp would save them."""

import json

import numpy as np
import pytest

gguf = pytest.importorskip("gguf")
pytest.importorskip("shapewise.models")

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
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 5, "head_dim": 18},
    "qwen2": {"use_sliding_window": True, "sliding_window": 7, "max_window_layers": 2},
    "qwen3": {"head_dim": 10, "num_attention_heads": 6, "num_key_value_heads": 2},
}


def stock_model(family, sizes=ODD, **changes):
    """A model of transformers. No gain is 1 and no bias 0, so that leaving one out shows."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weights in model.named_parameters():
        weights.normal_(float("norm" in name), 0.2)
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
    layer |= {"mlp.gate_proj": [wide, width], "mlp.up_proj": [wide, width], "mlp.down_proj": [width, wide]}
    table = [sizes["vocab_size"], width]
    shapes = {"model.embed_tokens": table, "lm_head": table, "model.norm": [width]}
    shapes |= {
        f"model.layers.{i}.{n}": s for i in range(sizes["num_hidden_layers"]) for n, s in layer.items()
    }
    return {f"{n}.weight": random.normal(len(s) == 1, 0.2, s).astype(np.float32) for n, s in shapes.items()}


def save_folder(folder, tensors, sizes=ODD, **changes):
    from safetensors.numpy import save_file

    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": "llama"} | sizes | changes))
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_gguf(path, tensors, sizes, kind="F32", family="llama", edit=None, **writer_options):
    """`edit(writer)` adds entries. Returns the tensors as the file holds them, dequantized."""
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
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, sizes["num_hidden_layers"])
    for name, array in tensors.items():
        stored_as = gguf.GGMLQuantizationType[kind if array.ndim == 2 else "F32"]
        data = gguf.quantize(array, stored_as)
        held[name] = gguf.dequantize(data, stored_as)
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, head_size // 2, *data.shape[1:]).swapaxes(1, 2).reshape(data.shape)
        writer.add_tensor(names.get_name(name, (".weight", ".bias")), data, raw_dtype=stored_as)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return held


def letters_tokenizer():
    """One token for each letter and for the space, from id 3 on."""
    from tokenizers import Tokenizer, decoders, models

    words = ["<unk>", "<s>", "</s>", *"abcdefghijklmnopqrstuvwxyz "]
    words += [f"[{i}]" for i in range(len(words), ODD["vocab_size"])]
    coder = Tokenizer(models.BPE({word: i for i, word in enumerate(words)}, [], unk_token="<unk>"))
    coder.add_special_tokens(words[:3])
    coder.decoder = decoders.Fuse()
    return coder
