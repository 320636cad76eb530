"""What agents and controllers both need from the operating system, Python and twistd."""
