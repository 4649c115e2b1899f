"""Reinforcement learning on verifiable rewards, with Never Give Up sampling."""
