"""What steers a call besides its arguments. A change takes effect at the next call."""

import os
from contextvars import ContextVar
from typing import Any

from shapewise.dialects.plan import checked_threads
from shapewise.machine.host import available_cores
from shapewise.passes.planning.policies import Ambient, Policy, current_policy

CHOICES: ContextVar[tuple[Policy | None, int | None]] = ContextVar("choices", default=(None, None))
"""The policy and the thread bound of the model that is running, for calls that name none of their own."""

# `os.environ.get` raises and catches a KeyError, which would be a fifth of a tiny call.
_ENVIRONMENT: dict[Any, Any] = vars(os.environ)["_data"]
_POLICY_VARIABLE = os.environ.encodekey("SHAPEWISE_POLICY")


class Settings:
    threads: int | None = None
    recorders: tuple[Any, ...] = ()
    """One for each `record` that is open."""


def set_num_threads(n: int) -> None:
    """Bound the threads of the functions, and of programs compiled without `threads`."""
    Settings.threads = checked_threads(n)


def ambient() -> tuple[Any, ...]:
    """All of the above, as part of a key."""
    return (
        Settings.threads,
        Settings.recorders,
        CHOICES.get(),
        Ambient.policy,
        _ENVIRONMENT.get(_POLICY_VARIABLE),
    )


def ambient_policy() -> Policy:
    return CHOICES.get()[0] or current_policy()


def ambient_threads() -> int | None:
    """The most threads that a call may use, if anyone has bounded them."""
    bounds = [bound for bound in (Settings.threads, CHOICES.get()[1]) if bound]
    return min(*bounds, available_cores()) if bounds else None
