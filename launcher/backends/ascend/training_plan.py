"""Moved to training/plan.py."""

from launcher.backends.ascend.training.plan import TrainingPlan as TrainingPlan
