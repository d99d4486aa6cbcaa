"""The training loop, with its evaluations, metrics and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from launcher.config import Config
from launcher.errors import JobError
from launcher.progress import progress
from launcher.training.batch_schedule import BatchSchedule
from launcher.training.checkpoint import State, save_checkpoint
from launcher.training.lr_schedule import LRScheduler
from launcher.training.metrics import METRICS_VERSION, History, metrics_line
from launcher.training.objective import Objective
from launcher.training.optimizer import Optimizer, clip_gradient
from launcher.training.parameters import AdapterVector
from launcher.training.plot import write_plot
from launcher.training.samples import count_labels

log = logging.getLogger(__name__)

SECONDS_BETWEEN_CHECKPOINTS = 30.0


class Trainer:
    def __init__(
        self,
        config: Config,
        batches: BatchSchedule,
        objective: Objective,
        vector: AdapterVector,
        state: State,
        history: History,
    ) -> None:
        """Training continues from `state`, and adds its metrics to `history`."""
        self._config, self._batches, self._objective, self._vector = config, batches, objective, vector
        self.state, self._history = state, history
        self._scheduler = LRScheduler(config.lr_schedule, batches.steps, batches.steps_per_epoch)
        self._optimizer = Optimizer(config.optimizer, state)

    def train(self, checkpoint: Path, metrics: Path, plot: Path, report: Callable[[int, int], object]) -> None:
        """`report` is given the steps done and their total."""
        steps, every, saved = self._batches.steps_to_run, self._config.finetune.save_steps, time.monotonic()

        def save() -> None:
            if self.state.step:
                save_checkpoint(checkpoint, self.state, self._history)
                write_plot(plot, self._history)

        with metrics.open("wb", buffering=0) as file, progress("Training", steps, done=self.state.step) as bar:
            if not self._history and self._batches.held_out:
                self._history.append({"version": METRICS_VERSION, "step": 0} | self._evaluate(self.state))
            file.write(b"".join(map(metrics_line, self._history)))
            try:
                while self.state.step < steps:
                    state, row = self._step(self.state)
                    self._history.append(row)
                    self.state = state
                    file.write(metrics_line(row))
                    bar.advance(note=f"loss {row['loss']:.4f}, {row['tokens'] / row['seconds']:,.0f} tokens/s")
                    report(state.step, steps)
                    if state.step % every == 0 if every else time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                        save()
                        saved = time.monotonic()
            except (KeyboardInterrupt, SystemExit):
                save()
                raise
        save()

    def _step(self, state: State) -> tuple[State, dict[str, Any]]:
        config, batches, started = self._config, self._batches, time.perf_counter()
        assert config.lora
        samples, rate = batches.samples(state.step), self._scheduler.rate(state.step)
        values, seed = self._vector.expand(state.values), (config.seed, state.step)
        with np.errstate(all="ignore"):
            loss, gradient = self._objective.loss_and_gradient(values, samples, config.lora.dropout, seed)
            gradient = self._vector.reduce(gradient)
            norm = clip_gradient(gradient, config.runner_wrapper)
        state = self._optimizer.step(gradient, rate)
        if not (math.isfinite(loss + norm) and np.isfinite(state.values).all()):
            raise _diverged(state.step)
        row = {
            "version": METRICS_VERSION,
            "step": state.step,
            "epoch": round(state.step / batches.steps_per_epoch, 4),
            "loss": loss,
            "learning_rate": rate,
            "grad_norm": norm,
            "tokens": sum(len(sample.ids) for sample in samples),
            "labels": count_labels(samples),
            "seconds": round(time.perf_counter() - started, 6),
        }
        every = config.finetune.eval_steps or batches.steps_per_epoch
        if batches.held_out and (state.step % every == 0 or state.step == batches.steps_to_run):
            row |= self._evaluate(state)
        return state, row

    def _evaluate(self, state: State) -> dict[str, float]:
        loss = self._objective.loss(self._vector.expand(state.values), self._batches.held_out)
        if not math.isfinite(loss):
            raise _diverged(state.step)
        log.info("step %d: held-out loss %.4f", state.step, loss)
        return {"eval_loss": loss}


def _diverged(step: int) -> JobError:
    return JobError(
        f"training diverged at step {step}: the loss or the adapter is no longer a finite number\n"
        "  fix: lower lr_schedule.learning_rate, and start again with --overwrite True"
    )
