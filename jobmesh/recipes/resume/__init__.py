"""Resuming a pipeline: what each step did and used, and whether that has changed since."""
