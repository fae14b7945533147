"""Run a PyTorch model's linear layers and attention through shapewise. Needs the extra `torch`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError(
        "running PyTorch models needs an extra: pip install 'shapewise[torch]'", name="torch"
    )

from shapewise.torch.models import Report, accelerate

__all__ = ["Report", "accelerate"]
