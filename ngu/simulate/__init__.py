"""Predict throughput, idle time and batches for other settings: `python -m ngu.simulate`."""
