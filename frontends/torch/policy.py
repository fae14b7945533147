"""The policy that an accelerated model's layers run under."""

from typing import Any

from shapewise.passes.planning.policies import PolicySpec, load_policy


class ModelPolicy:
    """Loaded once for all the layers. It is saved as it was named, since a file's rules cannot be pickled."""

    def __init__(self, spec: PolicySpec) -> None:
        self.spec, self.loaded = spec, None if spec is None else load_policy(spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelPolicy, (self.spec,)


AMBIENT = ModelPolicy(None)
