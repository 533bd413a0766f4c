"""Write columns of text to standard output, within what the terminal can show."""

import os
import shutil
import sys
from typing import Any

import click
from rich.cells import cell_len, set_cell_size

_ASCII = str.maketrans({"├": "+", "└": "`", "│": "|", "×": "x", "…": "~", "█": "#", **dict.fromkeys("▏▎▍▌▋▊▉", "-")})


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

    def fit(self, text: str, width: int) -> str:
        """Pad to a width. Longer text is cut on a terminal, and kept whole in a pipe."""
        spare = width - cell_len(text)
        return text + " " * spare if spare >= 0 or self.width is None else set_cell_size(text, max(width - 1, 0)) + "…"


def bar(share: float, width: int) -> str:
    full, part = divmod(max(round(share * width * 8), 1), 8)
    return "█" * full + " ▏▎▍▌▋▊▉"[part].strip()
