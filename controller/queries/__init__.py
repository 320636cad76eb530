"""Reads jobs and nodes back, from the core or the database, for clients and the dashboard."""
