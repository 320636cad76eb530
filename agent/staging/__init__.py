"""Brings a task's input files to this node, and its output files back."""
