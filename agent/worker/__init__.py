"""A worker: the process in which Python functions run. The agent itself never imports this package.

Frames in:  run.
Frames out: ready, unfit, value, ended.
"""
