"""Serves clients: their submissions and their requests."""
