"""Write columns of text to standard output, within what the terminal can show."""

import os
import shutil
import sys
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

_HEIGHTS = "▁▂▃▄▅▆▇█"
_ASCII = str.maketrans("├└│×…▏▎▍▌▋▊▉" + _HEIGHTS, "+`|x~-------" + "_.:-=+*#") | {ord("→"): "->"}


class Terminal:
    def __init__(self) -> None:
        is_terminal = sys.stdout.isatty()
        self.width = shutil.get_terminal_size().columns if is_terminal else None
        self._coloured = is_terminal and not os.environ.get("NO_COLOR")
        self._unicode = (sys.stdout.encoding or "").lower().startswith("utf")

    def style(self, text: str, **style: Any) -> str:
        return click.style(text, **style) if self._coloured and text else text

    def print(self, text: str = "") -> None:
        sys.stdout.write((text if self._unicode else text.translate(_ASCII)).rstrip() + "\n")

    def fit(self, text: str, width: int, *, keep_end: bool = False) -> str:
        """Pad to a width. Longer text is cut on a terminal, and kept whole in a pipe."""
        spare = width - cell_len(text)
        if spare >= 0 or self.width is None:
            return text + " " * spare
        cut = set_cell_size(text[::-1] if keep_end else text, max(width - 1, 0))
        return f"…{cut[::-1]}" if keep_end else f"{cut}…"


def bar(share: float, width: int) -> str:
    full, part = divmod(max(round(share * width * 8), 1), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[part].strip()


def sparkline(counts: list[int]) -> str:
    """Only an empty bin is blank."""
    return "".join(_HEIGHTS[(len(_HEIGHTS) * count - 1) // max(counts)] if count else " " for count in counts)


def number(value: float) -> str:
    return str(value) if type(value) is int and abs(value) < 10**8 else f"{value:.3g}"
