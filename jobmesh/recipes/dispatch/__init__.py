"""Sending a recipe's jobs to their hosts."""
