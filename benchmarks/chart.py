"""A chart of each workload's speed over the fastest peer's."""

from collections.abc import Mapping

from matplotlib.figure import Figure


def draw(ratios: Mapping[str, float], path: str) -> None:
    figure = Figure(figsize=(7, 0.26 * len(ratios) + 1), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(
        axes.barh(list(ratios), list(ratios.values()), 0.65, color="#3b76af"), fmt="%.2f", padding=4
    )
    axes.axvline(1, color="#888888", linestyle="--", linewidth=1, label="fastest peer")
    axes.set_xlabel("Time of the fastest of PyTorch, ONNX Runtime, OpenVINO and NumPy, over ours")
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=110)
