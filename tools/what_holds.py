"""Write book/what_holds.md from the recorded runs: ``python tools/what_holds.py``."""

from pathlib import Path

from chanattn_mini.experiments.claims import judge

PAGE = Path(__file__).parents[1] / "book" / "what_holds.md"
OPENING = """\
<!-- Written by tools/what_holds.py. Change the claims or the records, and run it again. -->

# What holds

Open a line for its criterion, its figures, and the controls that fail the same criterion.
"""
SECTIONS = {"Paper A": ["A"], "Paper B": ["B"], "Questions of our own": ["A+", "B+"]}
SHORT = {
    "holds under a condition": "conditional",
    "yes, under a condition": "conditional",
    "incorrect as stated": "incorrect",
}
CLOSING = """\
## How to read the verdicts

| Verdict | Meaning |
|---|---|
| holds | The run meets the criterion. |
| conditional | It does so in the stated circumstances. |
| not reproduced | Our run does not meet it. That refutes no theorem: they are asymptotic upper \
bounds with hidden constants. |
| incorrect | A formula shows that the statement, as printed, is false. |
| out of reach | The sizes that a theorem asks for are beyond any practical run. |
| yes, no | The answer to a question that neither paper raises. |

A **control** is a method or setting for which the claim is false. It goes through the same
criterion, and the project's tests fail if it passes. Statements that a formula decides have none.

The criteria are not blind. We knew the theory and the results of pilot runs, and chose some
controls after their [recorded run](studies.md). Where a limit changed after its run, the entry
says so. A ± is a 95% interval for the mean over seeds, and "reliably" means that the interval of a
paired difference excludes zero. Symbols are as in [Notation and errata](notation.md), equation
numbers are the papers' own, and a DiT is the diffusion transformer that draws $Q$.
"""


def entry(c: dict) -> str:
    """One claim: a line, with its detail folded beneath."""
    chapter, heading = c["section"].split("#")
    verdict = c["verdict"] + (f": {c['condition']}" if c["condition"] else "")
    lines = [
        '<details class="claim">',
        f"<summary>{c['title']} <b>{SHORT.get(c['verdict'], c['verdict'])}</b></summary>\n",
        f"{c['claim']} ({c['where']}) {c['note']}".rstrip() + "\n",
        f"- **Verdict:** {verdict}. See [{heading}]({chapter}.ipynb#{heading.replace(' ', '-')}).",
        f"- **{'Computed' if c['exact'] else 'Run'}:** {c['ran']}",
        f"- **Criterion:** {c['criterion']}",
        f"- **Found:** {c['measured']}.",
        *(f"- **Control, which fails:** {k['what']}: {k['measured']}." for k in c["controls"]),
        "\n</details>\n",
    ]
    return "\n".join(lines).replace(" ± ", "&nbsp;±&nbsp;")


def page() -> str:
    """The whole page."""
    claims, parts = judge().values(), [OPENING]
    for heading, papers in SECTIONS.items():
        parts += [f"## {heading}\n", *(entry(c) for c in claims if c["paper"] in papers)]
    return "\n".join([*parts, CLOSING])


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
