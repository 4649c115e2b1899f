"""One page that compares runs: `python -m ngu.report RUN... --out FILE.html`."""
