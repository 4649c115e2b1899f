"""One look for every figure. A figure is an image, so no name inside it can act on the page."""

import base64
import io
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from ngu.pages.page import Picture
from ngu.run.display import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart, and then some more.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#8c6d31"),
    *("#7b4fd0", "#a6b727", "#999999", "#b2182b", "#01665e", "#f4a6a0"),
)
PANEL = (2.9, 2.3)  # inches
TITLE_CHARACTERS = 36


def colours(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(names, cycle(COLOURS)))


@contextmanager
def style() -> Iterator[None]:
    settings = {
        "text.parse_math": False,  # a $ in a name is a dollar
        "svg.fonttype": "none",
        "svg.hashsalt": "ngu",
        "font.size": 9,
        "axes.titlesize": 10,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#e8e8e8",
        "legend.frameon": False,
    }
    with matplotlib.rc_context(settings), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has more fonts
        yield


def panels(
    titles: Sequence[str], x: str, y: str = "", columns: int = 4, size: tuple[float, float] = PANEL
) -> tuple[Figure, list[Axes]]:
    columns = min(columns, len(titles))
    rows = -(-len(titles) // columns)
    width, height = size[0] * columns + 0.3, size[1] * rows
    figure = Figure((width, height))
    # Fixed margins, which spare a pass to measure the text.
    margins = {"left": 0.65 / width, "right": 1 - 0.15 / width, "wspace": 0.55 / (size[0] - 0.55)}
    margins |= {"bottom": 0.5 / height, "top": 1 - 0.3 / height, "hspace": 0.8 / (size[1] - 0.8)}
    grid, axes = figure.add_gridspec(rows, columns, **margins), []
    for place, title in enumerate(titles):
        axes.append(panel := figure.add_subplot(grid[place]))
        short = title if len(title) <= TITLE_CHARACTERS else title[: TITLE_CHARACTERS - 1] + "…"
        panel.set(title=printable(short), xlabel=x, ylabel="" if place % columns else y)
        panel.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10]))
        if "tokens" in x:
            panel.xaxis.set_major_formatter(EngFormatter(sep=""))
    return figure, axes


def band(axes: Axes, x: np.ndarray, mean: np.ndarray, margin: np.ndarray, colour: str) -> None:
    """A curve of shares inside its interval."""
    axes.plot(x, mean, color=colour, linewidth=1.5, marker="o" if len(x) < 6 else "", markersize=3)
    low, high = np.clip([mean - margin, mean + margin], 0, 1)
    axes.fill_between(x, low, high, color=colour, alpha=0.15, linewidth=0)


def log_scale(axes: Axes) -> None:
    """With plain numbers, since the usual labels are mathematics, which `style` turns off."""
    axes.set_yscale("log")
    axes.yaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_minor_formatter("")


def svg(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def picture(figure: Figure, description: str, tab: str | None = None) -> Picture:
    uri = f"data:image/svg+xml;base64,{base64.b64encode(svg(figure)).decode()}"
    return Picture(uri, description, tab)
