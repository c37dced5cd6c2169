"""How a run shows itself: as lines on stderr, or as a figure and a few lines that update in place in a notebook."""

import time
from collections import deque

from .. import console
from ..console import Styled
from .metrics import Metrics


class Terminal:
    def is_due(self) -> bool:
        return console.status_line.is_due()

    def status(self, fraction: float, text: str) -> None:
        console.status_line.show(fraction, text)

    def section(self) -> None:
        """The lines that follow belong to a new step."""

    def line(self, parts: Styled) -> None:
        console.say(parts)

    def close(self) -> None:
        console.status_line.clear()


class Notebook:
    """Two outputs that are replaced and never added to, so the notebook does not grow with the run."""

    def __init__(self, metrics: Metrics) -> None:
        from IPython.display import display

        self.metrics, self.progress = metrics, ""
        self.lines: deque[Styled] = deque(maxlen=30)
        self.next_text = self.next_figure = 0.0
        self.figure = display(self._picture(), raw=True, display_id=True)
        self.text = display(self._html(), raw=True, display_id=True)
        self.next_figure = 0.0  # the first values should show at once

    def _picture(self) -> dict[str, object]:
        from .plots import draw

        start = time.monotonic()
        picture = draw({"": self.metrics})._repr_png_()
        self.next_figure = time.monotonic() + 35 * (time.monotonic() - start)  # which keeps drawing to 3% of the time
        return {"image/png": picture, "text/plain": "<Figure: loss and accuracy>"}

    def _html(self) -> dict[str, str]:
        parts = [part for line in self.lines for part in [*line, ("\n", "plain")]]
        return {"text/html": self.progress + console.to_html(parts), "text/plain": console.to_plain(parts)}

    def is_due(self) -> bool:
        return time.monotonic() > self.next_text

    def status(self, fraction: float, text: str) -> None:
        self.progress = f'<progress value="{fraction:.3f}" style="width:100%"></progress>' + console.to_html(
            [(text, "plain")]
        )
        self.next_text = time.monotonic() + 0.5
        self.text.update(self._html(), raw=True)
        if self.metrics and time.monotonic() > self.next_figure:
            self.figure.update(self._picture(), raw=True)

    def section(self) -> None:
        self.lines.clear()

    def line(self, parts: Styled) -> None:
        self.lines.append(parts)

    def close(self) -> None:
        self.progress = ""
        self.text.update(self._html(), raw=True)
        self.figure.update(self._picture(), raw=True)
