"""Where a run's time and tokens go: `python -m ngu.profile RUN`."""
