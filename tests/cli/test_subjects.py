"""Every command takes IR, a Python function, an ONNX file or a language model, with a user's passes."""

import json
import shutil

import numpy as np
import pytest
from front_door import EXAMPLES, ROOT, shapewise

FUNCTIONS = """
import numpy as np
import shapewise as sw
from beside import WIDTH

rng = np.random.default_rng(0)
weights = sw.pack_weights(rng.standard_normal((WIDTH, WIDTH), np.float32) / 8, quantize="int8")
gain = rng.standard_normal(WIDTH, np.float32)


def layer(x, times=1):
    return x + times * sw.qmatmul(sw.rms_norm(x, gain), weights, activations="int8")


@sw.jit(dynamic={"x": [0]})
def scaled(x, y):
    return np.tanh(x) * y


def broken(x):
    return x.no_such_method()


scaled.example = (np.ones((3, 4), np.float32), np.full(4, 2, np.float32))
"""
NORM = """<ir_version: 10, opset_import: ["" : 21]>
norm (float[batch, n, 32] x) => (float[batch, n, n] y) <float one = {1}, int64[1] last = {-1}> {
    squares = Mul(x, x)
    mean = ReduceMean(squares, last)
    root = Sqrt(mean)
    inverse = Div(one, root)
    normed = Mul(x, inverse)
    turned = Transpose<perm = [0, 2, 1]>(x)
    y = MatMul(normed, turned)
}"""
QUICK = "--seconds 0 --threads 1"
DROP = "--load passes.py -p drop-norms"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "beside.py").write_text("WIDTH = 256")
    (tmp_path / "f.py").write_text(FUNCTIONS)
    shutil.copy(ROOT / "tests/helpers/norm_passes.py", "passes.py")
    return tmp_path


def command(line, status=0):
    outcome = shapewise(*line.split())
    assert outcome.status == status, outcome.err
    return outcome.out


def make(kind, folder):
    """A subject of that kind with an RMS norm in it, and the flags that size it."""
    if kind == "function":
        return "f.py:layer --shape x=2x256"
    if kind == "ir":
        command("opt f.py:layer --shape x=2x256 -o layer.mlir")
        return "layer.mlir"
    if kind == "onnx":
        onnx = pytest.importorskip("onnx")
        onnx.save(onnx.parser.parse_model(NORM), "norm.onnx")
        return "norm.onnx --shape x=2x3x32"
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    (folder / "model").mkdir()
    save_folder(folder / "model", random_llama())
    return "model --prompt-tokens 3 --new-tokens 2 --phase decode"


KINDS = ["function", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("ir", "onnx", "model"))]


@pytest.mark.parametrize("kind", KINDS)
def test_the_check_says_whether_a_pass_kept_the_answer(here, kind):
    subject = make(kind, here)
    assert ": ok" in command(f"run {subject} -p cse --policy never --check")
    assert "FAILED" in command(f"run {subject} {DROP} --check", status=1)
    (here / "policy.py").write_text((here / "passes.py").read_text() + "\npasses = [DropNorms()]")
    assert "FAILED" in command(f"run {subject} --policy policy.py --check", status=1)


@pytest.mark.parametrize("kind", KINDS)
def test_every_command_takes_it_with_passes(here, kind):
    subject = make(kind, here)
    for line in ("opt", "explain --all", f"sweep {QUICK} --only fusions --limit 2 --json"):
        assert '"div"' in command(f"{line} {subject}").replace("div,", '"div"')
    counts = [
        json.loads(command(f"bench {subject} --policy never {QUICK} --json {passes}"))["results"][0][
            "kernels"
        ]
        for passes in ("", f"{DROP},dce")
    ]
    assert counts[0] > counts[1] > 0
    assert '"sqrt"' not in command(f"opt {subject} {DROP},dce")
    command(f"tune {subject} {QUICK} --limit 1 --only plans -o table.json")
    assert "measured fastest" in command(f"explain {subject} --threads 1 --policy table.json")


@pytest.mark.parametrize("seed", [0, 2])
def test_a_lost_norm_fails_the_check_at_every_seed(seed):
    """Standard normal rows are nearly normalized, and int8 activations excuse what is left."""
    command(f"run f.py:layer --shape x=1x256 {DROP} --check --seed {seed}", status=1)


def test_a_function_is_sized_by_flags_and_failing_those_by_its_example():
    command("run f.py:scaled -o out.npz")
    assert np.allclose(np.load("out.npz")["result0"], np.full((3, 4), 2 * np.tanh(1)))
    assert command("run f.py --shape x=7x4") == "made up from seed 0: x: 7x4xf32\nresult0: 7x4xf32\n"
    np.save("x.npy", x := np.linspace(-1, 1, 256).reshape(1, 256))
    command("run f.py:layer --input x=x.npy --input times=0 -o out.npz")
    assert np.allclose(np.load("out.npz")["result0"], x)


def test_the_shipped_functions_are_subjects():
    from shapewise.lab.subjects import read_subjects

    names = [subject.name for subject in read_subjects([str(EXAMPLES / "functions.py")], {})]
    assert len(names) == 11 and names[0].endswith("functions.py:narrow_mlp")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run f.py:layr", "f.py: error: unknown function 'layr'; did you mean 'layer'?"),
        ("run f.py:layer", "f.py:layer: error: argument 'x' has no size; give --shape x=4x256"),
        ("run f.py:layer --shape xx=1x256", "did you mean 'x'"),
        ("run f.py:layer --shape x=1x255", "f.py:12:"),
        ("explain f.py:layer --shape x=1000000000000x256", "making up 'x'"),
        ("bench f.py:broken --shape x=2", "f.py:21:12: error:"),
        ("opt absent.py:f", "loading absent.py raised FileNotFoundError"),
        ("sweep beside.py", "no function has an `example`"),
        ("explain absent/model.gguf", "error: "),
        ("run absent.onnx", "error: "),
    ],
)
def test_a_subject_that_cannot_be_read_sized_or_traced_gets_one_line(line, message):
    status, _, err = shapewise(*line.split())
    (error,) = (line for line in err.splitlines() if not line.startswith("loading"))
    assert status == 1 and message in error and "internal error" not in error


def test_a_name_cannot_steer_the_terminal(here):
    name, shown = "a\x1b[2J\nb", r"a\x1b[2J\nb"
    text = (EXAMPLES / "gated_mlp.mlir").read_text()
    (here / f"{name}.mlir").write_text(text.replace("?x256xf32>", r'?x256xf32> {sw.name = "a\1B[2J\0Ab"}', 1))
    (here / f"{name}.py").write_text("fuse = lambda fusion, target: (False, 'a\\x1b[2J\\nb')")
    file, policy, quick = f"{name}.mlir", ("--policy", f"{name}.py"), QUICK.split()
    for line in (
        ("run", file, "--profile"),
        ("run", file, "--shape", f"{name}=1"),
        ("run", file, f"--{name}"),
        ("explain", file, *policy),
        ("bench", file, "--policy", "default", *policy, *quick),
        ("sweep", file, "--only", "fusions", "--limit", 1, "--plans", *policy, *quick),
        ("sweep", file, "--only", "fusions", "--limit", 1, "--csv", *quick),
        ("export", file, "-o", name, "--name", "f"),
    ):
        printed = "".join(shapewise(*line)[1:])
        assert shown in printed and "\x1b" not in printed and "\nb" not in printed.replace("\nbe", ""), line
