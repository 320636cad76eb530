"""Gives the core real processes and files."""
