"""`shapewise bench`. No test depends on how long anything really takes."""

import json

import pytest
from front_door import example, shapewise

QUICK = "--seconds", 0, "--threads", 1


def test_each_policy_plans_its_own_program(tmp_path):
    (tmp_path / "loud.py").write_text(
        "import sys\ndef choose(problem, target, candidates):\n"
        "    print(problem.sizes['m'], file=sys.stderr)\n    return candidates[0]"
    )
    line = "bench", example("grouped_scales"), "--shape", "x=3x256", *QUICK
    status, out, err = shapewise(*line, "--policy", "default", "--policy", tmp_path / "loud.py", "--json")
    first, second = json.loads(out)["results"]
    assert (status, err, first["policy"], second["policy"], first["speedup"]) == (
        0,
        "3\n",
        "default",
        "loud",
        1,
    )
    assert second["rounds"] == 6 and second["quartiles"][0] <= second["seconds"] <= second["quartiles"][1]
    assert "x 3x256" in (text := shapewise(*line).out) and "\ndefault " in text


def test_an_onnx_model_gets_inputs_whose_sizes_agree(tmp_path):
    onnx = pytest.importorskip("onnx")
    text = """<ir_version: 10, opset_import: ["" : 21]>
    sum (float[batch, length, 8] a, float[batch, length, 8] b) => (float[batch, length, 8] c)
    { c = Add(a, b) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "sum.onnx")
    assert "a 1x128x8, b 1x128x8" in shapewise("bench", path, *QUICK).out
    assert "a 2x5x8, b 2x5x8" in shapewise("bench", path, "--shape", "b=2x5x8", *QUICK).out
    assert "unknown argument 'x'" in shapewise("bench", path, "--shape", "x=2", *QUICK).err


@pytest.mark.slow
def test_a_language_model_is_timed_in_tokens_a_second(tmp_path):
    pytest.importorskip("gguf")
    from language_models import random_llama, save_folder

    save_folder(tmp_path, random_llama())
    sizes = "--prompt-tokens", 3, "--new-tokens", 2, "--weights", "int4"
    status, out, err = shapewise(
        "bench", tmp_path, "--policy", "default", "--policy", "unfused", *sizes, *QUICK, "--json"
    )
    assert status == 0 and "compiling under unfused" in err
    found = [
        (r["measure"], r["policy"], round(r["tokens_per_second"] * r["seconds"]))
        for r in json.loads(out)["results"]
    ]
    assert found == [
        (phase, policy, n)
        for phase, n in (("prefill", 3), ("decode", 2))
        for policy in ("default", "unfused")
    ]


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("absent.mlir", 1, "cannot read absent.mlir"),
        ("absent.mlir --policy fussed", 1, "did you mean 'fused'"),
        ("model.gguf --shape x=1", 2, "takes --prompt-tokens"),
        ("model.gguf --weights int3", 2, "one of int8, int4, none"),
    ],
)
def test_mistakes(line, status, message):
    outcome = shapewise("bench", *line.split())
    assert outcome.status == status and message in outcome.err
