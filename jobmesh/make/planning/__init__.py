"""From the rules to the targets that are to be made."""
