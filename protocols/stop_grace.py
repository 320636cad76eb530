"""How long a task that is being stopped has between TERM and KILL, unless whoever stops it says otherwise."""

STOP_GRACE_SECONDS = 2.0
TIME_LIMIT_GRACE_SECONDS = 30.0  # of a batch job or step, at its time limit
