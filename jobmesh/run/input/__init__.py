"""Turns a run's input into the values or the stdin of each task."""
