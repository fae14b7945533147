"""What `sw.record` writes is ready for the command line."""

import json

import numpy as np
import pytest
from front_door import shapewise
from support import values

import shapewise as sw

PACKED, GAIN = sw.pack_weights(values((8, 8), "i4"), bits=4), values(8)


@sw.jit(dynamic={"x": [0]})
def step(x, keys, cached, offset):
    q = sw.qmatmul(sw.rms_norm(x, GAIN), PACKED).reshape(1, -1, 2, 4).transpose(0, 2, 1, 3)
    return sw.cached_attention(q, q, q, keys, cached, offset)


def run_steps():
    caches = np.zeros((2, 40, 1, 2, 4), np.float32)
    for offset, rows in ((0, 20), (20, 1), (21, 1)):
        step(values((rows, 8)), *caches, np.int64(offset))


def test_each_distinct_program_is_written_once_with_its_sizes(tmp_path):
    run_steps()  # launches that are known already are recorded too
    with sw.record(tmp_path / "new"):
        run_steps()
        for rows in (17, 18):  # one bucket
            sw.matmul(values((rows, 8)), values((9, 8)).T)
    sw.softmax(GAIN)

    rows = []
    for path in sorted((tmp_path / "new").glob("*.mlir")):
        decisions = json.loads(shapewise("explain", path, "--json").out)
        problems = [decision["problem"] for decision in decisions if "problem" in decision]
        rows += [(problem["op"], problem["sizes"]["m"]) for problem in problems if "m" in problem["sizes"]]
        assert shapewise("run", path, "--check").status == 0
    assert sorted(rows) == [("matmul", 24), ("qmatmul", 1), ("qmatmul", 24)]
    assert sorted(int(np.load(path)["offset"]) for path in (tmp_path / "new").glob("*.npz")) == [0, 20]


@pytest.mark.slow
def test_a_table_tuned_on_a_recording_steers_the_program(tmp_path):
    function, x = sw.jit(lambda x: sw.qmatmul(x, PACKED), dynamic={"x": [0]}), values((19, 8))
    with sw.record(tmp_path):
        function(x)
    assert shapewise("tune", tmp_path, "-o", tmp_path / "table.json", "--threads", 1).status == 0
    (tmp_path / "again.mlir").write_text(function.ir(x))
    line = ("explain", tmp_path / "again.mlir", "--shape", "x=19x8", "--threads", 1, "--json")
    status, out, err = shapewise(*line, "--policy", tmp_path / "table.json")
    assert status == 0 and "measured" in json.loads(out)[0]["reason"], err


def test_a_folder_that_cannot_be_made(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(sw.ShapewiseError, match="cannot make the folder"), sw.record(tmp_path / "file"):
        pass
