"""Keeping PyTorch's threads off the cores while ours work.

After each parallel op, OpenMP's workers spin for milliseconds, on the very cores that the next product
needs. Where shapewise does all the heavy work, the light ops in between run on the calling thread instead.
"""

import ctypes
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import nn

_HEAVY = (nn.modules.conv._ConvNd, nn.RNNBase, nn.Bilinear)
_SET_ASIDE: ContextVar[int | None] = ContextVar("threads", default=None)


def thread_limit() -> int:
    """What the user allows PyTorch, and so us, even inside `one_thread`."""
    return _SET_ASIDE.get() or torch.get_num_threads()


def limit_threads(model: nn.Module, replaced: Collection[str], skipped: Collection[str]) -> None:
    """Give one PyTorch thread to each outermost part of the model that leaves PyTorch no heavy work."""
    modules = dict(model.named_modules())
    ours = {modules[name] for name in replaced}
    theirs = {modules[name] for name in skipped} | {m for m in modules.values() if isinstance(m, _HEAVY)}

    def visit(module: nn.Module, covered: bool) -> None:
        parts = set(module.modules())
        # `generate` calls an encoder without going through the model around it.
        is_entry = not covered or hasattr(module, "main_input_name")
        is_called = type(module).forward is not nn.Module.forward
        if is_entry and is_called and len(parts) > 1 and parts & ours and not parts & theirs:
            covered = True
            if not isinstance(module.forward, _OnOneThread):
                module.forward = _OnOneThread(module.forward)
        for child in module.children():
            visit(child, covered)

    visit(model, covered=False)


class _OnOneThread:
    """Wraps `forward`. Unlike a closure it can be copied; unlike a hook it cleans up after Ctrl-C."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        # `generate` reads the signature, which `inspect` finds under this name.
        self.__wrapped__ = forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.__wrapped__(*args, **kwargs)
        with one_thread():
            return self.__wrapped__(*args, **kwargs)


@contextmanager
def one_thread() -> Iterator[None]:
    set_threads, threads = _openmp_setter(), torch.get_num_threads()
    before = _SET_ASIDE.set(thread_limit())
    try:
        set_threads(1)
        yield
    finally:
        set_threads(threads)
        _SET_ASIDE.reset(before)


@cache
def _openmp_setter() -> Callable[[int], object]:
    """OpenMP's own setting belongs to the calling thread; `torch.set_num_threads` reaches others too."""
    # A build of PyTorch without OpenMP has no spinning workers to hold back.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda threads: None)
