"""The CPUs, memory and GPUs that this node offers, and the limits on them."""
