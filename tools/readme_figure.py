"""Draw the README's figure from the recorded run: ``python tools/readme_figure.py``."""

from pathlib import Path

import chanattn_mini as ca
from chanattn_mini import plots

figure = plots.few.by_unlabelled(ca.load_record("few_labels"))
figure.savefig(Path(__file__).parents[1] / "book" / "_static" / "readme.png", dpi=110)
