"""The figures of paper A's studies. Each function takes a record and returns a figure."""

import numpy as np
from matplotlib.figure import Figure

from .._core.records import Record
from .._core.stats import over_seeds
from ..theory.harmonics import harmonic_dims
from ..theory.spectra import relu_eigenvalues
from .style import COLORS, band, baseline, label, legend_above, shades, subplots, table_map, ticks

MODELS = ("vanilla", "attention")


def kernel_error(record: Record) -> Figure:
    """The error of each finite kernel against its size."""
    figure, (left, right) = subplots(2, note=record, sharey=True)
    size = record.axis("size")
    band(left, size, record.array("vanilla"), "vanilla", "vanilla network against eq. (2)")
    band(left, size, record.array("attention"), "attention", "XCA network against eq. (5)")
    band(left, size, record.array("harmonic"), "harmonic", "harmonic network (paper B)")
    band(right, size, record.array("sample"), "attention", "eq. (5) against eq. (4)")
    for ax, name in ((left, "width $m$"), (right, "size $N$ of $Q$")):
        ax.plot(size, size**-0.5, "k--", linewidth=1, label="slope −½")
        label(ax, name, "largest relative error" if ax is left else "", log="xy")
        ax.set_ylim(top=12)
    return figure


def spectra(record: Record) -> Figure:
    """Exact eigenvalues, those of a Gram matrix, and those of a real network."""
    figure, axes = subplots(2, note=record)
    d = record["settings"]["d"]
    mu, dims = relu_eigenvalues(d, 12).numpy(), harmonic_dims(d, 12).numpy()
    exact = np.repeat(mu[mu > 0], np.minimum(dims[mu > 0], 300).astype(int))
    for ax, model, power, count in zip(axes, MODELS, (1, 3), (300, 75)):
        index = np.arange(1, count + 1)
        ax.step(index, exact[:count] ** power, "k", where="mid", linewidth=1, label="exact")
        for part, name, color in (("gram", "Gram matrix", "zero"), ("network", "network", model)):
            values = record.array(f"{model}_{part}").mean(0)[:count]
            ax.plot(
                index, values, "x" if part == "gram" else ".", color=COLORS[color], ms=4, label=name
            )
        label(ax, "index $j$", r"eigenvalue $\lambda_j$", model, "xy")
    return figure


def synthetic_by_n(record: Record) -> Figure:
    """What the paper's Figure 1 describes: the loss at a fixed step, and the stopping ratio."""
    figure, (left, right) = subplots(2, note=record)
    n, settings = record.axis("n"), record["settings"]
    steps, late = (np.array(record["cells"][0][key]) for key in ("steps", "frozen_steps"))
    scale = n ** (3 * settings["d"] / (4 * settings["d"] - 1))
    for model in MODELS:
        risk = record.array("risk", model=model)
        band(left, n, risk[..., -1] + settings["noise"] ** 2, model, model, marker="o")
        ratio = steps[risk.argmin(-1)].mean(0) / scale
        right.plot(n, ratio, "o-", color=COLORS[model], ms=4, label=f"{model}, trained")
    ratio = late[record.array("frozen_risk", model="attention").argmin(-1)].mean(0) / scale
    right.plot(n, ratio, "o--", color=COLORS["attention"], ms=4, label="attention, closed form")
    right.axhspan(0.17, 0.23, color="k", alpha=0.25, linewidth=0, label="the paper's range")
    baseline(left, record.array("zero").mean() + settings["noise"] ** 2)
    label(left, "$n$", "test loss", f"at step {steps[-1]}")
    label(right, "$n$", r"$\hat t_n\,/\,n^{3d/(4d-1)}$", "stopping-time ratio")
    right.set_yscale("symlog", linthresh=0.1, linscale=0.5)  # the best step can be 0
    right.set_ylim(0, 1e8)
    right.legend(frameon=False, fontsize=8, ncols=2, loc="upper center", columnspacing=0.8)
    return figure


def synthetic_by_step(record: Record) -> Figure:
    """What the paper's Figure 2 describes, continued by the closed form."""
    sizes = [n for n in (100, 300, 500, 1000) if n in record["grid"]["n"]] or record["grid"]["n"][
        :1
    ]
    shape = (2, 2) if len(sizes) == 4 else (len(sizes), 1)
    figure, axes = subplots(*shape, height=2.6, note=record, sharey=True, squeeze=False)
    steps, late = (np.array(record["cells"][0][key]) for key in ("steps", "frozen_steps"))
    after, zero = late >= steps[-1], record.array("zero").mean()
    for ax, n in zip(axes.flat, sizes):
        for model in MODELS:
            real, frozen = (record.array(key, n=n, model=model) for key in ("risk", "frozen_risk"))
            band(ax, steps[1:], real[:, 1:], model, f"{model}, both layers")
            band(ax, late[after], frozen[:, after], model, f"{model}, closed form", linestyle="--")
        baseline(ax, zero)
        ax.set_ylim(0.5 * zero, 3 * zero)
        label(ax, "step $t$", "risk", f"$n$ = {n}", "x", legend=False)
    legend_above(axes.flat[0])
    return figure


def synthetic_fair(record: Record) -> Figure:
    """Each network at its own stopping time."""
    figure, axes = subplots(3, note=record, sharey=True)
    for model in MODELS:
        risks = {
            "eq. (14) as printed": record.array("risk_printed", model=model),
            "norm-aware stop": record.array("risk_norm_aware", model=model),
            "best step, in hindsight": record.array("frozen_risk", model=model).min(-1),
        }
        for ax, risk in zip(axes, risks.values()):
            band(ax, record.axis("n"), risk, model, model, marker="o")
    for ax, title in zip(axes, risks):
        baseline(ax, record.array("zero").mean())
        label(ax, "$n$", "risk (closed form)" if ax is axes[0] else "", title, legend=ax is axes[2])
    return figure


def readings(record: Record) -> Figure:
    """The centred variant beside the two networks of the paper."""
    sizes = record["grid"]["n"]
    figure, axes = subplots(len(sizes), note=record, sharey=True, squeeze=False)
    steps, zero = record["cells"][0]["steps"], record.array("zero").mean()
    curves = {"vanilla": "vanilla", "as written": "attention", "centred": "centred"}
    for ax, n in zip(axes.flat, sizes):
        for reading, color in curves.items():
            name = "attention, as written" if color == "attention" else reading
            band(ax, steps[1:], record.array("risk", n=n, reading=reading)[:, 1:], color, name)
        baseline(ax, zero)
        ax.set_ylim(0.6 * zero, 2 * zero)
        first, last = ax is axes.flat[0], ax is axes.flat[-1]
        label(ax, "step $t$", "risk" if first else "", f"$n$ = {n}", "x", legend=last)
    return figure


def rates(record: Record, inputs: str = "uniform") -> Figure:
    """Risk against n: one row per target, one column per stopping rule."""
    figure, axes = subplots(4, 3, height=2.1, note=record, sharex=True, sharey="row")
    targets = "smooth", "no constant", "rough"
    rules = "eq. (14) as printed", "norm-aware", "validation", "oracle"
    n = record.axis("n")
    for (row, column), ax in np.ndenumerate(axes):
        for model in MODELS:
            risk = record.array("risk", inputs=inputs, model=model)[..., row, column]
            band(ax, n, risk, model, model, marker="o")
        if row == 2:
            baseline(ax, 1)
        x, y = "$n$" if row == 2 else "", "" if column else f"risk, {targets[row]}"
        label(ax, x, y, "" if row else rules[column], "xy", legend=(row, column) == (0, 3))
        ticks(ax, n[::2])
    return figure


def powers(record: Record) -> Figure:
    """The best power for each target and size, and how much it gains."""
    figure, (left, right) = subplots(2, note=record, height=3.3)
    p, s = (np.array(record["settings"][key]) for key in ("powers", "smoothness"))
    risk, n = record.array("risk"), record.axis("n")
    best = p[risk.mean(0).argmin(1)].T
    text = [[f"{value:g}" for value in row] for row in best]
    table_map(left, best, n, s, text, p.max())
    label(left, "$n$", "smoothness $s$", "power with the least mean risk")
    for index, color in enumerate(shades(len(s))):
        ratio = risk[:, -1, :, index] / risk[:, -1, :1, index]
        band(right, p, ratio, color, f"$s$ = {s[index]:g}", marker="o")
    label(right, "power $p$", "risk over vanilla's", f"at the best step, $n$ = {n[-1]}")
    return figure


def regime(record: Record) -> Figure:
    """Weight movement, the gap to the closed form, and the risk, against ηt."""
    figure, axes = subplots(3, 2, height=2.6, note=record, sharex="row")
    widths, zero = record.axis("width").tolist(), record.array("zero").mean()
    for model, (moved, gap, risk) in zip(MODELS, axes):
        time = record.array("time", model=model)[0, 0, 1:]
        for width, color in zip(widths, shades(len(widths))):
            for ax, field in ((moved, "movement"), (gap, "gap"), (risk, "risk")):
                values = record.array(field, model=model, width=width)[:, 1:]
                band(ax, time, values, color, f"$m$ = {width}" if ax is moved else "")
        frozen = record.array("frozen_risk", model=model, width=widths[-1]).mean(0)[1:]
        risk.plot(time, frozen, "k--", label=f"frozen, $m$ = {widths[-1]}")
        baseline(risk, zero)
        label(moved, r"$\eta t$", model, r"$\|W - W(0)\|\,/\,\|W(0)\|$", "xy")
        label(gap, r"$\eta t$", "", "relative gap to the closed form", "xy")
        label(risk, r"$\eta t$", "", "risk", "xy")
    return figure


def tables(record: Record) -> Figure:
    """The estimator's test error over that of tuned kernel ridge regression."""
    figure, ax = subplots(note=record)
    mse, names = record.array("mse"), record["grid"]["table"]
    ratio = over_seeds(mse[..., :3] / mse[..., 3:])
    bars = {"default": "auto", "$p$ = 0": "vanilla", "$p$ = 1": "attention"}
    for k, (name, color) in enumerate(bars.items()):
        at, height, error = np.arange(len(names)) + (k - 1) / 4, ratio.mean[:, k], ratio.error[:, k]
        ax.bar(at, height, 0.23, yerr=error, color=COLORS[color], label=name)
    baseline(ax, 1, "RBF kernel ridge")
    ax.set_xticks(range(len(names)), names)
    ax.set_ylim(0, 1.5 * ratio.high.max())
    label(ax, "", "test MSE over kernel ridge's")
    return figure
