"""Draw the README's figure from the recorded run: ``python tools/readme_figure.py``."""

from pathlib import Path

import chanattn_mini as ca
from chanattn_mini import plots

record = ca.load_record("synthetic")
figure, ax = plots.subplots(height=2.6, note=record)
steps = record["cells"][0]["frozen_steps"][1:]
for model in record["grid"]["model"]:
    plots.band(ax, steps, record.array("frozen_risk", n=1000, model=model)[:, 1:], model, model)
plots.baseline(ax, record.array("zero").mean())
ax.set_ylim(0.01, 0.04)
plots.label(
    ax, "step", "risk", "A linear target in 50 dimensions, n = 1000, first layer frozen", "x"
)
figure.savefig(Path(__file__).parents[1] / "book" / "_static" / "readme.png", dpi=110)
