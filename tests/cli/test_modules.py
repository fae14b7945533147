"""A PyTorch module, and a file in KernelBench's form, as subjects."""

import json

import numpy as np
import pytest
from front_door import shapewise

torch = pytest.importorskip("torch")

from shapewise.lab.subjects import read_subjects, run_file  # noqa: E402

MODULES = """import torch
from torch import nn

torch.manual_seed(0)
OFFSET = torch.randn(8)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(11, 8), nn.Linear(8, 11, bias=False)
        self.head.weight, self.gain = self.table.weight, torch.rand(8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, ids, gain, scale=2.0):
        self.gain += 1
        gain *= scale
        x = self.layer(self.table(ids) * gain + OFFSET) * self.gain
        return {"logits": self.head(x).mT, "ids": ids, "half": x * torch.tensor([0.5])}


class Left(nn.Module):
    def forward(self, x):
        return x.median(0)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


net, left, branching, bare = Net(), Left(), Branching(), nn.Linear(3, 2)
net.example = torch.tensor([[1, 5, 10], [0, 2, 2]]), torch.randn(8)
left.example = branching.example = (torch.ones(3),)
"""
PROGRAM = """import torch


class Model(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear, self.norm = torch.nn.Linear(width, 6), torch.nn.BatchNorm1d(6)

    def forward(self, x, shift):
        return self.norm(self.linear(x.to(x.device))).relu() + shift + ADDED


ADDED = {}
get_inputs = lambda: [torch.randn(5, 12), 0.5]
get_init_inputs = lambda: [12]
"""
QUICK = "--seconds 0 --threads 1"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODULES)
    for added in (1, 2):
        (tmp_path / f"{added}_Program.py").write_text(PROGRAM.format(added))


def command(line):
    outcome = shapewise(*line.split())
    assert outcome.status == 0, outcome.err
    return outcome.out


@pytest.mark.slow
def test_a_module_gives_the_tensors_of_eager_pytorch_in_order():
    command("run m.py:net --check -o out.npz")
    net = run_file("m.py")["net"].eval()
    with torch.no_grad():
        for actual, expected in zip(np.load("out.npz").values(), net(*net.example).values(), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert "result0: 4x11x9xf32\nresult1: 4x9xi64" in command("run m.py:net --shape ids=4x9 --check")


def test_files_in_kernelbenchs_form_keep_their_own_names_and_values():
    for added in (1, 2):
        command(f"run {added}_Program.py -o out.npz")
        defined = run_file(f"{added}_Program.py")
        torch.manual_seed(0)
        with torch.no_grad():
            expected = defined["Model"](12).eval()(*defined["get_inputs"]())
        np.testing.assert_allclose(np.load("out.npz")["result0"], expected, atol=1e-5)
    (subject,) = read_subjects(["1_Program.py"], {})
    assert [argument.name for argument in subject.arguments if not argument.constant] == ["x"]


@pytest.mark.slow
def test_every_command_takes_a_module():
    assert "linear.weight" in command("opt 1_Program.py")
    assert "1_Program.py:10" in command("explain 1_Program.py --all")
    raced = json.loads(command(f"bench 1_Program.py --policy never --policy default {QUICK} --json"))
    assert raced["results"][0]["kernels"] > raced["results"][1]["kernels"]
    command(f"sweep 1_Program.py {QUICK} --only fusions --limit 1")
    command(f"tune 1_Program.py {QUICK} --limit 1 --only plans -o table.json")
    command(f"report 1_Program.py {QUICK} -o page.html")
    assert "program.o" in command("export 1_Program.py -o built --name program")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run m.py:left", "m.py:24:1: error: aten.median.dim would stay in PyTorch"),
        ("run m.py:branching", "m.py:29:1: error: a branch, a number or a shape depends on"),
        ("run m.py:bare", "argument 'input' has no size"),
        ("run m.py:Net", "Net is a class; name an instance"),
        ("run 1_Program.py --shape x=5x13", "1_Program.py:10:"),
    ],
)
def test_a_module_that_cannot_run_whole_gets_one_line(line, message, capfd):
    status, _, err = shapewise(*line.split())
    (error,) = (err + capfd.readouterr().err).splitlines()
    assert status == 1 and message in error and "internal error" not in error


@pytest.mark.slow
def test_a_model_of_transformers_is_a_subject(tmp_path):
    pytest.importorskip("transformers")
    (tmp_path / "bert.py").write_text(
        "import torch, transformers\n"
        "sizes = dict(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)\n"
        "bert = transformers.BertModel(transformers.BertConfig(**sizes))\n"
        "bert.example = torch.randint(9, (2, 5)), torch.ones(2, 5).tril(3).long()"
    )
    assert "sw.attention" in command("opt bert.py")


def test_a_module_keeps_nothing_from_one_size_to_the_next(tmp_path):
    kept = "+ vars(self).setdefault('first', x.sum(1, keepdim=True))"
    (tmp_path / "kept.py").write_text(PROGRAM.format(0).replace("+ ADDED", kept))
    subjects = read_subjects(["kept.py"], {}, [{"x": (2, 12)}, {"x": (3, 12)}])
    assert [subject.inputs["x"].shape for subject in subjects] == [(2, 12), (3, 12)]


def test_a_subject_that_cannot_be_read_or_sized_is_left_out():
    failed, sizes = [], [{"x": (2, 12)}, {"x": (2, 13)}]
    subjects = read_subjects(
        ["absent.mlir", "1_Program.py"], {}, sizes, left_out=lambda *pair: failed.append(pair)
    )
    assert [(subject.name, subject.axes) for subject in subjects] == [("1_Program.py x=2x12", {"x": "2x12"})]
    assert [name for name, _ in failed] == ["absent.mlir", "1_Program.py x=2x13"]
