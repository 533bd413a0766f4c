"""The measured rows as an SVG chart, in colours that read on a light page and on a dark one."""

import math
from html import escape

from benchmarks.wide.report import Row, is_timed, ratio

_BARS = 25
_WIDTH, _LEFT, _RIGHT, _TOP, _PITCH = 820, 370, 760, 66, 18
_KEY = "Bar: a peer that runs no code, made to checksum and commit. Ring: any peer, even pickle, with only fsync."
_INK, _WIN, _LOSS = "#768390", "#2f81f7", "#db6d28"


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(text)}</text>'


def chart(results: Row) -> str:
    """Rows at even steps of rank, from the best to the worst, so that nobody chooses which are shown."""
    rows = sorted((row for row in results["rows"] if row.get("safe")), key=lambda row: -ratio(row, "safe"))
    rows = list(filter(is_timed, rows)) or rows
    shown = [rows[rank] for rank in sorted({round(bar * (len(rows) - 1) / (_BARS - 1)) for bar in range(_BARS)})]
    powers = [math.log2(ratio(row, peer)) for row in shown for peer in ("safe", "as_is")]
    low, high = math.floor(min(*powers, -1)), math.ceil(max(*powers, 1))
    bottom = _TOP + len(shown) * _PITCH

    def place(value: float) -> float:
        return round(_LEFT + (math.log2(value) - low) / (high - low) * (_RIGHT - _LEFT), 1)

    wins = sum(ratio(row, "safe") >= 1 for row in rows)
    parts = [
        f'<g font-size="14" font-weight="bold">{_text(8, 18, "Speed against the fastest peer")}</g>',
        _text(
            8, 36, f"Faster in {wins} of {len(rows)} rows over 10 ms. Shown: {len(shown)}, evenly from best to worst."
        ),
        _text(8, 52, _KEY),
    ]
    for power in range(low, high + 1):
        x = place(2**power)
        parts.append(f'<path d="M{x} {_TOP}V{bottom}" stroke="{_INK}" opacity="{0.25 if power else 1}"/>')
        parts.append(_text(x, bottom + 15, f"{2**power}×" if power >= 0 else f"1/{2**-power}", "middle"))
    for number, row in enumerate(shown):
        y, value = _TOP + number * _PITCH + _PITCH // 2, ratio(row, "safe")
        parts += [
            _text(_LEFT - 10, y + 4, row["name"], "end"),
            f'<path d="M{place(1)} {y}H{place(value)}" stroke="{_WIN if value >= 1 else _LOSS}" stroke-width="12"/>',
            f'<circle cx="{place(ratio(row, "as_is"))}" cy="{y}" r="3" fill="#fff" stroke="{_INK}"/>',
            _text(_WIDTH - 8, y + 4, f"{value:.2f}×", "end"),
        ]
    frame = f'width="{_WIDTH}" height="{bottom + 24}" viewBox="0 0 {_WIDTH} {bottom + 24}"'
    style = f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>', *parts, "</svg>\n"])
