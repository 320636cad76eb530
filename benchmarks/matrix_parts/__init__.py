"""The parts of the `matrix` benchmark."""
