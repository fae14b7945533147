"""Whole language models, of the families in families.py. Their files and text need the extra `models`."""

from shapewise.models.model import Model, load

__all__ = ["Model", "load"]
