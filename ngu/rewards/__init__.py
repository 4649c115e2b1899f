"""Scoring completions: the built-in maths reward, and users' functions in TRL's or verl's form."""

from ngu.rewards.maths import math_reward
from ngu.rewards.rounds import Scores
from ngu.rewards.scorer import Scorer

__all__ = ["Scorer", "Scores", "math_reward"]
