"""What a node keeps for each job, between its tasks."""
