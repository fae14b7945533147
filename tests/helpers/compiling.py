"""A model under `torch.compile`, with counts of what it does."""

from unittest import mock

import torch
from torch._dynamo.utils import counters

from shapewise.runtime.native import Launch
from shapewise.torch import Report


class Compiled:
    def __init__(self, model, dynamic=None):
        torch.compiler.reset()
        self.model, self.report, self.graphs = model, Report(), 0
        options = {"report": self.report}
        self._run = torch.compile(model, backend="shapewise", dynamic=dynamic, options=options)

    def __call__(self, *arguments, **keywords):
        before = counters["stats"]["unique_graphs"]
        with mock.patch.object(Launch, "__call__", autospec=True, side_effect=Launch.__call__) as launch:
            result = self._run(*arguments, **keywords)
        self.native_calls = launch.call_count
        self.graphs += counters["stats"]["unique_graphs"] - before
        return result

    def check(self, *arguments, tolerance=1e-4, **keywords):
        """The result, which has the values, the types and the strides of eager PyTorch's."""
        result, expected = self(*arguments, **keywords), self.model(*arguments, **keywords)
        torch.testing.assert_close(
            result, expected, rtol=tolerance, atol=tolerance, equal_nan=True, check_stride=True
        )
        return result

    @property
    def left(self):
        """The names of the ops that stay in PyTorch."""
        return {text.partition(":")[0].split(".")[-2:][0] for text in self.report.skipped.values()}
