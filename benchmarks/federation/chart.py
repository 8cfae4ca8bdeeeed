"""Draw the results of `reference`, in colours that show on light and on dark pages.

python -m benchmarks.federation.chart results.json flower.svg
"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

INK = "#7d8590"
SYSTEMS = {"disco": ("disco-py", "#2f81f7"), "flower": ("Flower", "#d9772b")}
STYLE = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor"], INK),
    **dict.fromkeys(["xtick.color", "ytick.color"], INK),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "font.size": 11,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "svg.fonttype": "none",
    "svg.hashsalt": "fixed",
}


def draw(results, path):
    figure, (by_time, by_bytes) = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="tight")
    for axes, cost, unit in ((by_time, "seconds", 1), (by_bytes, "bytes", 1e6)):
        axes.axhline(results["flower"]["rounds"][-1]["loss"], color=INK, linewidth=0.8, ls=":")
        for system, (name, colour) in SYSTEMS.items():
            rounds = results[system]["rounds"]
            costs, losses = [r[cost] / unit for r in rounds], [r["loss"] for r in rounds]
            axes.plot(costs, losses, "o-", color=colour, markersize=3, linewidth=1.8)
            label = {"xytext": (-5, 7), "textcoords": "offset points", "weight": "bold"}
            axes.annotate(name, (costs[0], losses[0]), color=colour, **label)
    by_time.margins(y=0.12)
    by_time.set(xlabel="Training time (seconds)", ylabel="Test loss", xlim=0)
    by_bytes.set(xlabel="Traffic, up and down (MB, log scale)", xscale="log")
    by_bytes.xaxis.set_major_formatter("{x:,.0f}")
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    with plt.rc_context(STYLE):
        draw(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])
