"""Whole language models: Llama, Mistral, Qwen2 and Qwen3. Needs the extra `models`."""

from importlib.util import find_spec

if not all(map(find_spec, ("gguf", "huggingface_hub", "jinja2", "tokenizers"))):
    raise ModuleNotFoundError(
        "running language models needs an extra: pip install 'shapewise[models]'", name="gguf"
    )

from shapewise.models.model import Model, load

__all__ = ["Model", "load"]
