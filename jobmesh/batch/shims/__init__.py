"""Stand-ins for Slurm's commands that read and change the queue."""
