"""How a run shows itself: as lines on stderr, or as a figure and a few lines that update in place in a notebook."""

import time
from collections import deque

from .. import console
from ..console import Styled
from .metrics import Metrics

_LINE_END: tuple[str, console.Style] = ("\n", "plain")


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


class NotebookText:
    """One output that is replaced and never added to, so the notebook does not grow with the work."""

    def __init__(self) -> None:
        from IPython.display import display

        self.progress, self.next_text = "", 0.0
        self.heading: list[Styled] | None = None  # the lines before the first section, which stay
        self.lines: deque[Styled] = deque(maxlen=30)
        self.text = display(self._html(), raw=True, display_id=True)

    def _html(self) -> dict[str, str]:
        parts: Styled = [part for line in [*(self.heading or ()), *self.lines] for part in [*line, _LINE_END]]
        return {"text/html": self.progress + console.to_html(parts), "text/plain": console.to_plain(parts)}

    def is_due(self) -> bool:
        return time.monotonic() > self.next_text

    def status(self, fraction: float, text: str) -> None:
        bar = f'<progress value="{fraction:.3f}" style="width:100%"></progress>'
        self.progress, self.next_text = bar + console.to_html([(text, "plain")]), time.monotonic() + 0.5
        self.text.update(self._html(), raw=True)

    def section(self) -> None:
        self.heading = list(self.lines) if self.heading is None else self.heading
        self.lines.clear()

    def line(self, parts: Styled) -> None:
        self.lines.append(parts)

    def close(self) -> None:
        self.progress = ""
        self.text.update(self._html(), raw=True)


class Notebook(NotebookText):
    """The same, under a figure of the run's curves."""

    def __init__(self, metrics: Metrics) -> None:
        from IPython.display import display

        self.metrics, self.began_at, self.drawn_at, self.pause = metrics, time.monotonic(), 0.0, 0.0
        self.figure = display(self._picture(), raw=True, display_id=True)
        super().__init__()

    def _picture(self) -> dict[str, object]:
        from .plots import draw

        start = time.monotonic()
        picture = draw({"": self.metrics})._repr_png_()
        self.drawn_at = time.monotonic()
        # In the long run, drawing takes 3% of the time. At the start, the curve should be seen to grow.
        self.pause = min(35 * (self.drawn_at - start), 2 * (start - self.began_at) + 0.2) if self.metrics else 0
        return {"image/png": picture, "text/plain": "<Figure: loss and accuracy>"}

    def _redraw(self, share_of_pause: float) -> None:
        if time.monotonic() >= self.drawn_at + share_of_pause * self.pause:
            self.figure.update(self._picture(), raw=True)

    def status(self, fraction: float, text: str) -> None:
        super().status(fraction, text)
        if any(len(series.steps) > 1 for series in self.metrics.values()):
            self._redraw(1)

    def section(self) -> None:
        """A validation has ended, and the training clock still stands."""
        super().section()
        self._redraw(0.5)

    def close(self) -> None:
        super().close()
        self._redraw(0)


def progress_display() -> Terminal | NotebookText:
    return NotebookText() if console.notebook_shell() else Terminal()
