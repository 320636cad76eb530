"""Stored pickles name the parset classes in this module, so it stays their public home."""

from jobmesh.frontend.parsets.parset import MissingKey, Parset, _Entry

__all__ = ["MissingKey", "Parset"]
MissingKey.__module__ = Parset.__module__ = _Entry.__module__ = __name__
