"""`shapewise calibrate`, the profile that it saves, and plans that must not depend on the host."""

import json
from dataclasses import replace

import numpy as np
import pytest
from front_door import example, shapewise

from shapewise.lab.calibration import fitting_subjects
from shapewise.lab.calibration.fitting import Race, fitted, regret, scaled
from shapewise.lowering.kernels.families import family_for
from shapewise.machine import host
from shapewise.machine.profile import UNITS, shipped_profile
from shapewise.machine.target import TARGETS, find_target
from shapewise.passes.plan import plan_module

SHIPPED = shipped_profile("avx2")
TINY = example("tiny_mha")


def with_prices(profile, **factors):
    prices = {unit: price * factors.get(unit, 1) for unit, price in profile.nanoseconds.items()}
    return replace(profile, nanoseconds=prices)


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """A profile of this machine on which threads never pay."""
    monkeypatch.setenv("SHAPEWISE_PROFILE", str(path := tmp_path / "profile.json"))
    own = replace(SHIPPED, cpu=host.host_cpu_name(), target=find_target().name)
    path.write_text(with_prices(own, handoff=1e6).text())
    return path


def explained(*options):
    status, out, err = shapewise("explain", TINY, "--json", *options)
    assert status == 0
    return json.loads(out), err


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_each_target_has_a_shipped_profile_that_prices_every_unit(target):
    assert target.profile.nanoseconds.keys() == UNITS.keys()
    assert target.profile.prefetch.keys() == SHIPPED.prefetch.keys()
    assert (TARGETS[target.profile.target].lanes == 16) == (target.lanes == 16)


def test_a_fit_finds_the_prices_of_another_machine():
    target = find_target("avx2", 2)
    true = target.with_profile(with_prices(SHIPPED, handoff=6, score=3, broadcast=4))
    races, rng = [], np.random.default_rng(0)
    for case in fitting_subjects()[:40]:
        (decision,) = plan_module(case.module, "default", target=target)
        plans = [candidate.plan for candidate in decision.candidates[:8]]
        kernels = [family_for(decision.problem).work(decision.problem, target, plan) for plan in plans]
        race = Race(kernels, [plan.threads for plan in plans], [])
        races.append(
            replace(race, seconds=(race.estimates(true) + 4e-6) * rng.lognormal(0, 0.01, len(plans)))
        )
    found = fitted(SHIPPED, races, target)
    assert found.nanoseconds["handoff"] == pytest.approx(true.profile.nanoseconds["handoff"], rel=0.3)
    assert regret(races, target.with_profile(found))[1] < 1.1 < 1.3 < regret(races, target)[1]


def test_rates_alone_scale_the_prices():
    rates = SHIPPED.rates
    halved = {name: [rate / 2 for rate in rates.per_second[name]] for name in ("flops", "memory")}
    found = scaled(SHIPPED, replace(rates, per_second=rates.per_second | halved), find_target(SHIPPED.target))
    assert found.nanoseconds["multiply"] == 2 * SHIPPED.nanoseconds["multiply"]
    ratios = [
        price / SHIPPED.nanoseconds_per_byte[level] for level, price in found.nanoseconds_per_byte.items()
    ]
    assert ratios == [1, 1, 2]


@pytest.mark.slow
def test_calibrate_saves_a_profile_that_explain_names(tmp_path, monkeypatch):
    monkeypatch.setenv("SHAPEWISE_PROFILE", str(path := tmp_path / "new folder" / "profile.json"))
    status, out, err = shapewise("calibrate", "--seconds", 8)
    assert status == 0 and "GB/s from memory" in out and "bandwidth of l2" in err
    assert shapewise("explain", TINY)[1:] == (shapewise("explain", TINY).out, "")
    assert shapewise("explain", TINY).out.endswith(f"from the profile {path}.\n")


def test_a_saved_profile_steers_the_plans(saved):
    decisions, err = explained()
    assert not err and {(d["profile"], d["threads"]) for d in decisions} == {(str(saved), 1)}
    assert all(
        rival["estimate"] > 1 for d in decisions[1:2] for rival in d["runners_up"] if rival["threads"] > 1
    )


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"cpu": "', '"cpu": "other ', "it was measured on 'other"),
        ('"format": 1', '"format": 2', "format: Input should be 1"),
        ('"tile"', '"tyle"', "unknown price 'tyle'; did you mean 'tile'"),
        ('"tile": ', '"tile": -', "tile must be a positive number"),
        ('"tile": ', '"tile": NaN, "kernel": ', "tile must be a positive number"),
        ('"threads": [', '"threads": [1, ', "a value for each number of threads"),
        ("}\n", "", "Invalid JSON"),
    ],
)
def test_a_damaged_or_foreign_profile_is_named_and_not_used(saved, old, new, reason):
    saved.write_text(saved.read_text().replace(old, new))
    decisions, err = explained()
    assert err.count("\n") == 1 and f"{saved} is not used" in err and reason in err
    assert decisions[0]["profile"] == "shipped"


def test_a_price_that_is_newer_than_the_profile_is_the_shipped_one(saved):
    fields = json.loads(saved.read_text())
    del fields["nanoseconds"]["tile"]
    saved.write_text(json.dumps(fields), encoding="utf-8-sig")
    target = find_target()
    assert target.profile.name == str(saved) and target.profile.nanoseconds["handoff"] > 1e6
    assert target.profile.nanoseconds["tile"] == TARGETS[target.name].profile.nanoseconds["tile"]


def test_a_named_target_is_the_same_on_every_host(saved, monkeypatch):
    name = find_target().name

    def everything():
        lowered = shapewise("opt", example("grouped_scales"), "-p", "sw-pipeline", "--target", name).out
        return explained("--target", name), explained("--target", name, "--threads", 3), lowered

    before, on_host = everything(), explained()
    saved.unlink()
    monkeypatch.setattr(host, "cache_sizes", lambda: {"l1_bytes": 4096, "l2_bytes": 8192, "l3_bytes": 16384})
    monkeypatch.setattr(host, "available_cores", lambda: 1)
    assert everything() == before and explained() != on_host
