def digits(completions, **kwargs):
    """Solved when the first two characters are digits."""
    return [float(len(text) > 1 and text[:2].isdigit()) for text in completions]
