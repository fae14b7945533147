"""The README's chart: each workload's speed over the fastest peer's."""

from collections.abc import Mapping

from matplotlib.figure import Figure


def draw(ratios: Mapping[str, float], targets: Mapping[str, float], path: str) -> None:
    figure = Figure(figsize=(7, 0.26 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    names = list(ratios)
    axes.barh(names, list(ratios.values()), height=0.65, color="#3b76af")
    axes.scatter([targets[name] for name in names], names, marker="|", s=130, color="black", label="target")
    for name, ratio in ratios.items():
        axes.annotate(
            f"{ratio:.2f}", (max(ratio, targets[name]), name), (5, 0), textcoords="offset points", va="center"
        )
    axes.axvline(1, color="#888888", linestyle="--", linewidth=1, label="fastest peer")
    axes.set_xlabel("Time of the fastest of PyTorch, ONNX Runtime, OpenVINO and NumPy, over ours")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
