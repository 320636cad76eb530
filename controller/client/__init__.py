"""The one client that every front end uses."""
