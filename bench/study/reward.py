"""The testbed's reward. It stands alone so that a reward worker need not import torch."""


def exact(completions: list[str], answer: list[str]) -> list[float]:
    return [float(text == gold) for text, gold in zip(completions, answer, strict=True)]
