"""What builds keep on disk about their targets, and cleaning up after a command or a crash."""
