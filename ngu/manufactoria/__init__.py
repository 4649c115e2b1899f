"""Manufactoria, a code task from the DELTA benchmark: program a machine that works on a queue."""
