"""How often peers beat, and how long a silent one is waited for. docs/guarantees.md has the rules."""

HEARTBEAT_SECONDS = 1.0
LEAST_PATIENCE_SECONDS = 7.0
MOST_PATIENCE_SECONDS = 300.0
LEASE_MARGIN_SECONDS = 1.0  # attempts are suspended this long before the controller may replace them
HOLD_SECONDS = 3600.0  # that an agent keeps the attempts of an embedded controller that has gone silent
STANDING_HOLD_SECONDS = 24 * 3600.0  # the same for a standing one


def patience_for(age: float) -> float:
    """How long a peer may be silent before work that has run for `age` seconds is given up."""
    return min(MOST_PATIENCE_SECONDS, max(LEAST_PATIENCE_SECONDS, age / 10))
