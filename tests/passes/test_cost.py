"""Each term of the cost model, on work whose price is plain."""

from functools import reduce

import numpy as np
import pytest

import shapewise as sw
from shapewise.lowering.kernels.work import Work
from shapewise.machine.target import find_target
from shapewise.mlir import read_module
from shapewise.passes.decisions import listening
from shapewise.passes.fuse_kernels import Partition
from shapewise.passes.lower_to_tiles import LowerToTilesPass
from shapewise.passes.pipeline import run_pipeline
from shapewise.passes.plan import Decision
from shapewise.passes.planning.cost import priced_seconds

TARGET = find_target("avx2", 2)
PRICES, PER_BYTE = TARGET.profile.nanoseconds, TARGET.profile.nanoseconds_per_byte


def nanoseconds(work, threads):
    return 1e9 * priced_seconds([work], TARGET, threads) - PRICES["kernel"]


def test_a_second_thread_costs_a_handoff_and_halves_the_rest():
    idle, busy = Work(2, 1 << 20, 0), Work(1000, 1 << 20, 0).add(multiply=1e9)
    assert nanoseconds(idle, 2) == pytest.approx(PRICES["handoff"], abs=2 * PRICES["task"])
    assert nanoseconds(busy, 1) == pytest.approx(1e9 * PRICES["multiply"], rel=0.01)
    assert nanoseconds(busy, 2) == pytest.approx(0.5e9 * PRICES["multiply"], rel=0.01)


def test_bytes_pay_for_each_level_and_threads_share_the_memory():
    near, far = Work(0, 0, 1e5), Work(1000, 1 << 20, 1e10)
    assert nanoseconds(near, 1) == pytest.approx(1e5 * PER_BYTE["l2"])
    assert nanoseconds(far, 1) == pytest.approx(1e10 * sum(PER_BYTE.values()), rel=0.01)
    assert 0.55 < nanoseconds(far, 2) / nanoseconds(far, 1) < 1


def test_a_layers_plans_and_fusions_are_priced_by_the_whole_models_weights():
    def estimates(layers):
        layer = sw.jit(lambda x, w: np.tanh(sw.qmatmul(x, w)), inline=False)
        weights = [sw.pack_weights(np.ones((512, 512), np.float32)) for _ in range(layers)]
        text = sw.jit(lambda x, all_of: reduce(layer, all_of, x)).ir(np.ones((1, 512), np.float32), weights)
        with listening() as heard:
            run_pipeline(read_module(text), "default", 2, "avx2", stop=LowerToTilesPass)
        return heard.of(Decision)[0].chosen.estimate, heard.of(Partition)[0].graph.estimate

    for alone, in_a_model in zip(estimates(1), estimates(40)):
        assert in_a_model > 2 * alone
