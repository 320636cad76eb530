"""From a rule's command to the shell text that runs: quoting file names, and checking each command."""
