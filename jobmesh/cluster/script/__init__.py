"""Gives each call the caller's script as it stands, under the rule in docs/python.md.

The caller numbers each version of each variable that a call has ever named (`variables`), and a call carries the
numbers that are current (`tracker`). A worker loads a variable only when its number differs, so what calls do to it
stays until then. Whether a variable has changed is decided in one place, its `ValueWatch`.
"""
