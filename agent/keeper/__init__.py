"""The small processes that stand between an agent and its tasks.

    agent -- fork server -- keeper -- task and its descendants

The fork server forks keepers, which is far cheaper than starting interpreters. A keeper runs one task at a
time. Both outlive a killed agent for as long as it takes to kill its tasks.

This package imports only the cheapest modules of the standard library: its start-up is the user's wait.
"""
