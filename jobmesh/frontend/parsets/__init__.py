"""LOFAR's parsets and cluster descriptions, which recipes and `run --slf` read. Node scripts import them too."""
