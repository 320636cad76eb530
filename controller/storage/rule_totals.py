"""Keeps the journal's `rules` table: running totals for each profile of each job.

With them, no page or table has to read a million attempts to say how a job's rules have fared.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from jobmesh.controller.core.task_numbers import TaskNumbers
from jobmesh.controller.storage.database import Row, Statement
from jobmesh.protocols.messages import client_messages as c
from jobmesh.protocols.messages.codec import Message
from jobmesh.protocols.messages.tasks import CANCELLED, EXITED, OUT_OF_MEMORY, SKIPPED, TIMED_OUT

_DEFINE = "INSERT OR IGNORE INTO rules (job, profile, label, kind, step) VALUES (?, ?, ?, ?, ?)"
_ADD = "UPDATE rules SET total = total + ?, dependent = dependent OR ? WHERE job = ? AND profile = ?"
_ADD_ARRAY = "UPDATE rules SET total = total + ?, array_step = ? WHERE job = ? AND profile = ?"
_RECOUNT = """UPDATE rules SET total = total + ?, succeeded = succeeded + ?, failed = failed + ?,
    cancelled = cancelled + ? WHERE job = ? AND profile = ?"""
_END = """UPDATE rules SET succeeded = succeeded + ?, failed = failed + ?, cancelled = cancelled + ?,
    skipped = skipped + ?, runs = runs + ?, seconds = seconds + ?, cpu_seconds = cpu_seconds + ?,
    longest = max(longest, ?), peak_memory = max(peak_memory, ?) WHERE job = ? AND profile = ?"""
_LAST_ATTEMPT = "FROM attempts WHERE job = ?1 AND task = ?2 AND final"
REOPEN = f"""UPDATE rules SET failed = failed - 1, skipped = skipped - (SELECT outcome = '{SKIPPED}' {_LAST_ATTEMPT})
    WHERE job = ?1 AND profile = (SELECT profile {_LAST_ATTEMPT})"""

_PROFILE, _AFTER = itemgetter(1), itemgetter(4)  # of a `TaskRow`
# Columns of the rows for `SAVE_SUCCEEDED` and `SAVE_ENDED`.
_RULE, _SECONDS, _CPU_SECONDS, _MEMORY = itemgetter(0, 3), itemgetter(6), itemgetter(7), itemgetter(8)
_RULE_AND_ENDING = itemgetter(0, 3, 9, 10, 13)  # job, profile, outcome, code, final


def submitted(job: int, number: int, edit: Message) -> list[Statement]:
    if isinstance(edit, c.Define):
        profile = edit.profile
        return [(_DEFINE, [(job, edit.number, profile.label.encode(errors="surrogateescape"), profile.kind, number)])]
    if isinstance(edit, c.AddArray):
        return [(_ADD_ARRAY, [(len(TaskNumbers(edit.ranges)), number, job, edit.profile)])]
    if isinstance(edit, c.Add):
        dependent = any(map(_AFTER, edit.tasks))
        counts = Counter(map(_PROFILE, edit.tasks))
        return [(_ADD, [(count, dependent, job, profile) for profile, count in counts.items()])]
    if isinstance(edit, c.Recount):
        return [(_RECOUNT, [(*edit.changes, job, edit.profile)])]
    return []


def ended(successes: Sequence[Row], others: Sequence[Row], counts: Counter[str]) -> Statement:
    """Also adds to `counts` the tasks that ended, by state, and the attempts that will be repeated."""
    groups: dict[Row, list[Row]] = {}
    for rule, neighbours in groupby(successes, _RULE):
        groups.setdefault((*rule, EXITED, 0, True), []).extend(neighbours)
    for key, neighbours in groupby(others, _RULE_AND_ENDING):
        groups.setdefault(key, []).extend(neighbours)
    rows = []
    for (job, profile, outcome, code, final), group in groups.items():
        state = "succeeded" if outcome == EXITED and not code else "failed"
        if outcome == CANCELLED:
            state = CANCELLED
        counts[state if final else "repeated"] += len(group)
        ends = [len(group) if final and state == name else 0 for name in ("succeeded", "failed", CANCELLED)]
        ends.append(len(group) if outcome == SKIPPED else 0)  # These count as failed too, as they do for the job.
        # A run that was cut short from outside says nothing of what the rule needs.
        runs = group if outcome in (EXITED, TIMED_OUT, OUT_OF_MEMORY) else []
        seconds = list(map(_SECONDS, runs))
        costs = sum(seconds), sum(map(_CPU_SECONDS, runs)), max(seconds, default=0), max(map(_MEMORY, runs), default=0)
        rows.append((*ends, len(runs), *costs, job, profile))
    return _END, rows
