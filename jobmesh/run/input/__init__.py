"""Reads a run's values from arguments, files, tables and stdin."""
