"""Figures and tables as a notebook gets them."""

import io

import numpy as np

from chanattn_mini import plots
from chanattn_mini.plots import display, phones


def panels():
    figure, axes = plots.subplots(2, 2, note="From a <record>", sharex=True, sharey=True)
    for index, ax in enumerate(axes.flat):
        ax.plot([0, 1], [0, index], label="a curve")
        plots.label(ax, "step" * (index > 1), "risk" * (index == 0), f"case {index}" * (index < 2))
    plots.legend_above(axes[0, 0])
    return figure, list(axes.flat)


def test_stacked_panels_each_stand_alone():
    figure, axes = panels()
    assert phones.stack(figure)
    figure.savefig(io.BytesIO())
    boxes = np.array([ax.get_position().extents for ax in axes])
    assert np.ptp(boxes[:, 0]) < 0.01 and (boxes[1:, 3] < boxes[:-1, 1]).all()
    assert phones.fits(figure) and phones.finest(figure) * 340 > 9
    assert [ax.get_title() for ax in axes] == ["case 0", "case 1"] * 2
    for ax in axes:
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("step", "risk")
        assert ax.get_xticklabels() and ax.get_yticklabels()


def test_showing_gives_the_note_as_text_and_leaves_the_figure_alone(monkeypatch):
    shown, (figure, axes) = [], panels()
    monkeypatch.setenv("CHANATTN_STATIC", "1")
    monkeypatch.setattr(display, "_display", lambda markup, text: shown.append(markup))
    plots.show(figure, "Lines")
    assert "From a &lt;record&gt;</div>" in shown[0] and "<source" in shown[0]
    assert figure.get_figwidth() > 8 and len(figure.legends) == 1 and not axes[1].get_ylabel()
    assert figure.texts[0].get_visible()
