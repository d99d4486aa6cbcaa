"""The training loop, with its evaluations, metrics and checkpoints."""

import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from launcher.backends.cpu.training.batch import count_labels
from launcher.backends.cpu.training.checkpoint import History, load_checkpoint, save_checkpoint
from launcher.backends.cpu.training.course import Course
from launcher.backends.cpu.training.optimizer import State, adamw, clip
from launcher.backends.cpu.training.plan import TrainingPlan, starting_adapter
from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.job_model import open_model
from launcher.config import Config
from launcher.data.online import build_sample_rows
from launcher.errors import JobError
from launcher.machine import uninterrupted
from launcher.progress import progress
from launcher.training.lr_schedule import LRScheduler
from launcher.training.plot import write_plot

log = logging.getLogger(__name__)

METRICS, PLOT, CHECKPOINT = "metrics.jsonl", "loss.svg", "checkpoint.safetensors"
METRICS_VERSION = 1
SECONDS_BETWEEN_CHECKPOINTS = 30.0


class Trainer:
    def __init__(self, config: Config, work: Path, live: Path | None = None) -> None:
        """Checks the model and the data, loads them, and takes up the checkpoint in `work` if there is one."""
        spec, weights = open_model(config)
        self._config, self._output_dir, self._checkpoint = config, live or Path(config.output_dir), work / CHECKPOINT
        self._start = starting_adapter(config, spec)
        self._course = course = Course(config, build_sample_rows(config), spec.vocab_size)
        self._schedule = LRScheduler(config.lr_schedule, course.steps, course.steps_per_epoch)
        self.steps = min(course.steps, config.runner_config.stop_step or course.steps)
        plan = TrainingPlan.make(config, spec, weights, self._start, course.longest)

        self.history: History = []
        self._state = State.start(self._start.flatten())
        self._announce(plan)
        if self._checkpoint.exists():
            self._state, self.history = load_checkpoint(self._checkpoint, len(self._state.values))
            log.info("resuming after step %d", self._state.step)

        with uninterrupted():
            from launcher.backends.cpu.training.learner import Learner  # MindSpore takes seconds to import

        self._learner = Learner(spec, weights, self._start, plan)

    def train(self, report: Callable[[int, int], object]) -> Adapter:
        """`report` hears the steps done and their total."""
        every, saved = self._config.finetune.save_steps, time.monotonic()
        with (self._output_dir / METRICS).open("wb", buffering=0) as metrics, progress("Training", self.steps) as bar:
            if not self.history and self._course.held_out:
                self.history.append({"version": METRICS_VERSION, "step": 0} | self._evaluate(self._state))
            metrics.write(b"".join(map(_line, self.history)))
            bar.advance(self._state.step)
            try:
                while self._state.step < self.steps:
                    state, row = self._step(self._state)
                    self.history.append(row)
                    self._state = state
                    metrics.write(_line(row))
                    bar.advance(note=f"loss {row['loss']:.4f}, {row['tokens'] / row['seconds']:,.0f} tokens/s")
                    report(state.step, self.steps)
                    if state.step % every == 0 if every else time.monotonic() - saved > SECONDS_BETWEEN_CHECKPOINTS:
                        self._save()
                        saved = time.monotonic()
            except (KeyboardInterrupt, SystemExit):
                self._save()
                raise
        self._save()
        return self._start.unflatten(self._state.values)

    def _step(self, state: State) -> tuple[State, dict[str, Any]]:
        config, course, started = self._config, self._course, time.perf_counter()
        assert config.lora
        samples, rate = course.samples(state.step), self._schedule.rate(state.step)
        seed = (config.seed, state.step)
        with np.errstate(all="ignore"):
            loss, gradient = self._learner.loss_and_gradient(state.values, samples, config.lora.dropout, seed)
            norm = clip(gradient, config.runner_wrapper)
            state = adamw(state, gradient, rate, config.optimizer)
        if not (math.isfinite(loss + norm) and np.isfinite(state.values).all()):
            raise _diverged(state.step)
        row = {
            "version": METRICS_VERSION,
            "step": state.step,
            "epoch": round(state.step / course.steps_per_epoch, 4),
            "loss": loss,
            "learning_rate": rate,
            "grad_norm": norm,
            "tokens": sum(len(sample.ids) for sample in samples),
            "labels": count_labels(samples),
            "seconds": round(time.perf_counter() - started, 6),
        }
        is_due = state.step % (config.finetune.eval_steps or course.steps_per_epoch) == 0 or state.step == self.steps
        return state, row | self._evaluate(state) if is_due and course.held_out else row

    def _evaluate(self, state: State) -> dict[str, float]:
        loss = self._learner.loss(state.values, self._course.held_out)
        if not math.isfinite(loss):
            raise _diverged(state.step)
        log.info("step %d: held-out loss %.4f", state.step, loss)
        return {"eval_loss": loss}

    def _save(self) -> None:
        if self._state.step:
            save_checkpoint(self._checkpoint, self._state, self.history)
            write_plot(self._output_dir / PLOT, self.history)

    def _announce(self, plan: TrainingPlan) -> None:
        course, config = self._course, self._config
        log.info(
            "training %s adapter values on %s rows, with %s samples held out: %s steps in %s, %s kernels, %d threads",
            *(f"{count:,}" for count in (len(self._state.values), len(course.rows), len(course.held_out), self.steps)),
            plan.arithmetic,
            plan.kernels,
            plan.threads,
        )
        if course.never_reached:
            fix = "shuffle: True or drop_remainder: False would use them"
            log.warning("the last %d rows do not fill a step, and are left out: %s", course.never_reached, fix)
        if config.optimizer.learning_rate not in (None, config.lr_schedule.learning_rate):
            log.info("optimizer.learning_rate is not used: as in MindFormers, the rate is lr_schedule's")


def _line(row: dict[str, Any]) -> bytes:
    return orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)


def _diverged(step: int) -> JobError:
    return JobError(
        f"training diverged at step {step}: the loss or the adapter is no longer a finite number\n"
        "  fix: lower lr_schedule.learning_rate, and start again with --overwrite True"
    )
