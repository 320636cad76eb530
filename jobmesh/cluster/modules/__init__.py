"""The caller's own modules, and what else a new worker must know to run the same code."""
