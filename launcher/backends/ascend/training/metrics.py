"""metrics.jsonl and loss.svg, as a CPU run writes them."""

import logging
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from launcher.backends.interface import METRICS, PLOT
from launcher.files import atomic
from launcher.training.metrics import METRICS_VERSION, History, metrics_line
from launcher.training.plot import write_plot

log = logging.getLogger(__name__)


class MetricsFile:
    def __init__(self, folder: Path) -> None:
        self._path, self._has_started = folder / METRICS, False

    def history(self) -> History:
        rows = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with suppress(orjson.JSONDecodeError):  # a kill may cut the last line
                rows.append(orjson.loads(line))
        return rows

    def append(self, row: dict[str, Any]) -> None:
        """A value that overflowed is left out, since JSON has no NaN."""
        if not self._has_started:  # a resumed run repeats the steps after its checkpoint
            kept = [earlier for earlier in self.history() if earlier["step"] < row["step"]]
            with atomic(self._path) as draft:
                draft.write_bytes(b"".join(map(metrics_line, kept)))
            self._has_started = True
        finite = {key: value for key, value in row.items() if math.isfinite(value)}
        with self._path.open("ab") as file:
            file.write(metrics_line({"version": METRICS_VERSION} | finite))
        if "eval_loss" in row:
            log.info("step %d: held-out loss %.4f", row["step"], row["eval_loss"])

    def plot(self) -> None:
        if any("loss" in row for row in self.history()):
            write_plot(self._path.with_name(PLOT), self.history())
