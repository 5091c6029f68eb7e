"""A misspelt choice is refused, and a chapter gets the record that its scale asks for."""

import pytest

import chanattn_mini as ca
from chanattn_mini.experiments import STUDIES, results

# Every argument that is given as text, in every study that makes its own data.
CHOICES = [
    (name, key, first)
    for name, study in sorted(STUDIES.items())
    for key, value in study.scales["quick"].items()
    if not study.data and isinstance(first := value[0] if isinstance(value, list) else value, str)
]


@pytest.mark.parametrize(("name", "key", "right"), CHOICES)
def test_a_misspelt_choice_is_refused(name, key, right):
    for wrong in {right.upper(), right + "s", ""} - {right}:
        with pytest.raises(ValueError, match=key):
            ca.run_study(name, **{key: wrong})


def test_results_are_the_shipped_record_or_a_readers_own(monkeypatch):
    assert results("proof", "quick").recorded
    monkeypatch.setitem(
        STUDIES["proof"].scales, "paper", {"seed": [0], "n": [20], "d": 3, "noise": 1}
    )
    own = results("proof", "paper")
    assert not own.recorded and own["scale"] == "paper" and own["grid"]["n"] == [20]
    with pytest.raises(ValueError, match="scale"):
        results("proof", "Paper")
