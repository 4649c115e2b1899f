"""Evaluation: a fixed number of samples for each problem, from one version, with no retries."""

from ngu.evaluate.measure import evaluate

__all__ = ["evaluate"]
