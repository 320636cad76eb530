"""The `jobmesh` command. The shims that users have written to disk import `main` from here."""

from jobmesh.cli.subcommands import main as main
