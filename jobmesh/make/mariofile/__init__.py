"""Reading a MarioFile: its syntax, its templates and its variables."""
