"""The task model and the messages, with their encoding and their checks."""
