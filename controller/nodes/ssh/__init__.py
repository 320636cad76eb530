"""Nodes that are reached with ssh."""
