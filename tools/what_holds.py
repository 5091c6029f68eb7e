"""Write book/what_holds.md from the recorded runs: ``python tools/what_holds.py``."""

from pathlib import Path

from chanattn_mini.experiments.claims import judge

PAGE = Path(__file__).parents[1] / "book" / "what_holds.md"
INTRODUCTION = """\
<!-- Written by tools/what_holds.py. Change the claims or the records, and run it again. -->

# What holds

Each row is one checkable claim, in our words. Its criterion was fixed before the
[recorded run](studies.md) that decides it, but not blind: we knew the theory and the results of
pilot runs. A ± is a 95% interval for the mean over seeds, and "reliably" means that the
interval of a paired difference excludes zero.

- **Holds**: the run meets the criterion.
- **Holds under a condition**: it does so in the stated circumstances.
- **Not reproduced**: our run does not meet the criterion. The theorems are asymptotic upper bounds
  with hidden constants, so this refutes none of them.
- **Out of reach**: the sizes that a theorem asks for are beyond any practical run.
"""
SECTIONS = {
    "A": "## Paper A\n",
    "A+": "## Beyond paper A\n\nThe paper does not claim these. They ask how far its result on "
    "mini-ImageNet carries.\n",
    "B": "## Paper B\n",
}


def page() -> str:
    """The whole page."""
    claims, lines = judge().values(), [INTRODUCTION]
    for paper, heading in SECTIONS.items():
        lines += [heading, '<div class="claims">\n']
        lines.append("| Claim | What we ran | Measured | Verdict |")
        lines.append("|---|---|---|---|")
        for c in (claim for claim in claims if claim["paper"] == paper):
            verdict = f"**{c['verdict']}**" + (f": {c['condition']}" if c["condition"] else "")
            cells = (
                f"{c['claim']} ({c['where']})",
                f"{c['ran']}<br>*Criterion:* {c['criterion']}",
                c["measured"].replace(" ± ", "&nbsp;±&nbsp;").replace("; ", ";<br>"),
                f"{verdict} ([chapter]({c['chapter']}.ipynb))",
            )
            lines.append(f"| {' | '.join(cells)} |")
        lines.append("\n</div>\n")
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
