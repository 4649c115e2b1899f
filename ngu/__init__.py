"""Reinforcement learning on verifiable rewards, with Never Give Up sampling."""

from ngu.config import Config
from ngu.errors import NguError

__all__ = ["Config", "NguError"]
