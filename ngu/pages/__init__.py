"""Self-contained HTML pages: no script, no request, and users' and models' text stays text."""
