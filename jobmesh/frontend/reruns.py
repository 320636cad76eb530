"""Says which tasks started more than once because a node was lost. Each may have left files, or done a thing twice."""

from collections.abc import Iterable, Sequence

from jobmesh.controller.client.client import Client, JobHandle
from jobmesh.frontend.notices import say
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests
from jobmesh.protocols.messages.views import Reruns

MOST_NAMED = 100


def ask_for_reruns(client: Client, job: JobHandle) -> list[Sequence[int]]:
    """The tasks that certainly did, and those that may have."""
    try:
        view = client.ask(requests.GetReruns(job.token))
    except JobmeshError as error:
        say(f"cannot tell which tasks started more than once: {error}")
        return [(), ()]
    return [view["started_again"], view["perhaps_started_again"]]


def remark_on_names(certain: Sequence[str], possible: Sequence[str], most: int = MOST_NAMED) -> str:
    """Empty if there are none."""
    if not certain:
        return f"may have started more than once, since a node was lost: {_listed(possible, most)}" if possible else ""
    others = f"; perhaps also {_listed(possible, most)}" if possible else ""
    return f"started more than once, since a node was lost: {_listed(certain, most)}{others}"


def remark_on_tasks(certain: Iterable[int], possible: Iterable[int], most: int = MOST_NAMED) -> str:
    return remark_on_names(_spans(certain), _spans(possible), most)


def remark_on_job(view: Reruns, most: int = MOST_NAMED) -> str:
    return remark_on_tasks(view["started_again"], view["perhaps_started_again"], most)


def _spans(numbers: Iterable[int]) -> list[str]:
    spans: list[list[int]] = []
    for number in sorted(set(numbers)):
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    names = [f"{first}-{last}" if last > first else f"{first}" for first, last in spans]
    if names:
        names[0] = f"{'task' if names == [str(spans[0][0])] else 'tasks'} {names[0]}"
    return names


def _listed(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + (" and more" if len(names) > most else "")
