"""What a suite returns: a Markdown table, and perhaps a chart."""

from collections.abc import Callable
from html import escape
from pathlib import Path
from typing import NamedTuple

WIDTH, LABELS, VALUES, ROW = 720, 270, 70, 26
STYLE = (
    "text{font:14px sans-serif;fill:#1f2328}.title{font-weight:600}.page{fill:#fff}"
    ".ours{fill:#0969da}.peer{fill:#8c959f}"
    "@media(prefers-color-scheme:dark){text{fill:#e6edf3}.page{fill:#0d1117}.ours{fill:#4493f8}}"
)


class Chart(NamedTuple):
    """Horizontal bars. Those whose label names denseram stand out."""

    title: str
    bars: dict[str, float]
    number_format: str = ",.0f"

    def svg(self) -> str:
        height = ROW * len(self.bars) + 48
        scale = (WIDTH - LABELS - VALUES) / max(self.bars.values())
        parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">',
            f'<style>{STYLE}</style><rect class="page" width="100%" height="100%"/>',
            f'<text class="title" x="10" y="22">{escape(self.title)}</text>',
        ]
        for row, (label, value) in enumerate(self.bars.items()):
            top, length = 38 + row * ROW, round(value * scale)
            side = "ours" if "denseram" in label else "peer"
            parts.append(
                f'<text x="{LABELS - 8}" y="{top + 14}" text-anchor="end">{escape(label)}</text>'
                f'<rect class="{side}" x="{LABELS}" y="{top}" width="{length}" height="19"/>'
                f'<text x="{LABELS + length + 6}" y="{top + 14}">{value:{self.number_format}}</text>'
            )
        return "\n".join([*parts, "</svg>\n"])


class Results(NamedTuple):
    heading: list[str]
    rows: list[list[str]]
    chart: Chart | None = None

    def table(self) -> str:
        lines = [f"| {' | '.join(row)} |" for row in [self.heading, *self.rows]]
        lines.insert(1, "|---" + "|--:" * (len(self.heading) - 1) + "|")
        return "\n".join(lines)


# Takes a scratch directory.
Suite = Callable[[Path], Results]
