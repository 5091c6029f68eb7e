"""Put figures, sliders and tables into a notebook, in a form that survives on a static page."""

import base64
import html
import io
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from matplotlib.figure import Figure
from PIL import Image

from .._core.extras import import_extra


def _display(markup: str, text: str) -> None:
    import_extra("IPython.display", "notebooks").display(
        {"text/html": markup, "text/plain": text}, raw=True
    )


def _image(figure: Figure, alt: str, dpi: int, visible: bool = True) -> str:
    drawn, packed = io.BytesIO(), io.BytesIO()
    figure.savefig(drawn, format="png", dpi=dpi, pil_kwargs={"compress_level": 1})
    Image.open(drawn).convert("RGB").quantize(255, Image.Quantize.MAXCOVERAGE).save(packed, "png")
    data = base64.b64encode(packed.getvalue()).decode()
    style = f"width:{figure.get_figwidth() * 96:.0f}px;max-width:100%;margin:auto;display:"
    return (
        f'<img alt="{html.escape(alt)}" style="{style}{"block" if visible else "none"}" '
        f'src="data:image/png;base64,{data}">'
    )


def show(figure: Figure, alt: str) -> None:
    """Display a figure, with a description for readers who cannot see it."""
    _display(_image(figure, alt, 150), alt)


# It finds its own frames, so that it needs no id and no script tag, which JupyterLab would drop.
_ON_INPUT = (
    "const box=this.closest('.ca-slider'),text=this.dataset.texts.split('|')[this.value];"
    "box.querySelectorAll('img').forEach((m,i)=>m.style.display=i==this.value?'block':'none');"
    "box.querySelector('output').textContent=text;this.setAttribute('aria-valuetext',text)"
)


def slider(
    draw: Callable[[Any], Figure], values: Sequence[Any], name: str, alt: str, start: int = 0
) -> None:
    """Display ``draw(value)`` under a slider. All frames are drawn now, so it needs no kernel."""
    texts = [html.escape(f"{v:,}" if isinstance(v, int) else f"{v:g}") for v in values]
    frames = "".join(
        _image(draw(value), f"{alt} ({name}: {text})", 120, index == start)
        for index, (value, text) in enumerate(zip(values, texts))
    )
    control = (
        '<label style="display:flex;gap:.7em;align-items:center;max-width:34em;margin:.5em auto">'
        f'{html.escape(name)}<input type="range" min="0" max="{len(values) - 1}" value="{start}" '
        f'autocomplete="off" style="flex:1;min-width:4em" data-texts="{"|".join(texts)}" '
        f'aria-valuetext="{texts[start]}" oninput="{_ON_INPUT}" '
        'onkeydown="event.stopPropagation()">'  # or the arrow keys would also turn the page
        f'<output style="min-width:4.5em">{texts[start]}</output></label>'
    )
    _display(f'<div class="ca-slider">{control}{frames}</div>', alt)


def table(header: Sequence[str], rows: Iterable[Sequence[Any]], note: str = "") -> None:
    """Display a small table. Floats get three digits, and estimates their interval."""

    def cells(tag: str, row: Sequence[Any]) -> str:
        texts = [f"{value:.3g}" if isinstance(value, float) else f"{value}" for value in row]
        style = 'style="padding:.2em .7em;text-align:left"'
        return "<tr>" + "".join(f"<{tag} {style}>{html.escape(t)}</{tag}>" for t in texts) + "</tr>"

    body = "".join(cells("td", row) for row in rows)
    caption = f'<div style="font-size:.8em;text-align:right">{html.escape(note)}</div>'
    _display(
        '<div class="ca-table" style="overflow-x:auto;font-size:.9em"><table style="margin:auto">'
        f"<thead>{cells('th', header)}</thead><tbody>{body}</tbody></table>{caption}</div>",
        f"A table of {', '.join(header)}",
    )


def panel(callback: Callable[..., None], **choices: Sequence[Any]) -> None:
    """Controls that rerun ``callback`` in a live kernel, starting from each one's first choice.

    Widgets swallow errors, so the callback is first called directly, where one is raised. The
    book's build sets ``CHANATTN_STATIC``, and then gets only that call's output.
    """
    first = {name: options[0] for name, options in choices.items()}
    if os.environ.get("CHANATTN_STATIC"):
        return callback(**first)
    widgets = import_extra("ipywidgets", "notebooks")
    with import_extra("IPython.utils.capture", "notebooks").capture_output():
        callback(**first)
    menus = {name: widgets.Dropdown(options=list(options)) for name, options in choices.items()}
    widgets.interact(callback, **menus)
