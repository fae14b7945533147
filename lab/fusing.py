"""Reading and changing a policy's answers about fusions."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from shapewise.passes.decisions import Decisions
from shapewise.passes.fuse_kernels import FusionDecision
from shapewise.passes.planning.policy import Policy


def asked(decisions: Decisions) -> list[Any]:
    return [decision for decision in decisions.of(FusionDecision) if decision.fusion]


def overriding(policy: Policy, answers: Mapping[str, bool]) -> Policy:
    def fuse(fusion: Any, target: Any) -> Any:
        return answers[fusion.key] if fusion.key in answers else policy.fuse(fusion, target)

    return replace(policy, fuse_function=fuse)


def facts(fusion: Any) -> dict[str, Any]:
    return asdict(fusion)
