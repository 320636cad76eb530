"""Where jobs, their output and their blobs are kept."""
