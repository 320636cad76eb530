"""Requests about the controller and its nodes."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial

import jobmesh
from jobmesh.controller.api.context import Context
from jobmesh.controller.api.handlers import handler
from jobmesh.controller.queries import nodes
from jobmesh.controller.settings import parse_nodes
from jobmesh.controller.work_thread import Failed
from jobmesh.protocols.errors import JobmeshError
from jobmesh.protocols.messages import requests, views


@handler
async def about(context: Context, request: requests.GetAbout) -> views.About:
    return {"version": jobmesh.__version__, "host": os.uname().nodename, "standing": context.daemon.home is not None}


@handler
async def info(context: Context, request: requests.GetInfo) -> views.ControllerInfo:
    expires = context.nodes.certified_until()
    basics, warnings = await about(context, requests.GetAbout()), context.submissions.warnings()
    return {**basics, "pid": os.getpid(), "time": time.time(), "expires": expires, "warnings": warnings}


@handler
async def stop(context: Context, request: requests.StopController) -> views.Stopping:
    if context.daemon.on_stop_request is None:
        raise JobmeshError("this controller belongs to a running program")
    left_running = () if request.kill else context.core.nodes
    held = sum(len(node.running) for node in left_running if node.up)
    away = [node.name for node in left_running if node.running and not (node.up or node.lease.extended)]
    context.daemon.on_stop_request(request.kill)  # which takes effect after this turn, and so after the answer
    return {"held": held, "away": away}


@handler
async def open_dashboard(context: Context, request: requests.OpenDashboard) -> str:
    return await context.result_of(partial(context.daemon.serve_dashboard, request.port))


@handler
async def list_nodes(context: Context, request: requests.ListNodes) -> Sequence[views.NodeView]:
    seconds_left = request.settled
    while True:
        found = nodes.node_views(context.core, context.reactor.seconds())
        if seconds_left <= 0 or all(view["state"] != "connecting" for view in found):
            return found
        pause = 0.01 + len(found) / 5000
        await context.sleep(pause)
        seconds_left -= pause


@handler
async def diagnose(context: Context, request: requests.DiagnoseNodes) -> dict[str, views.NodeDiagnosis]:
    return {
        name: {"version": node.facts.version, "clock": node.link.clock_offset, "expires": node.link.certified_until}
        for name, node in context.core.nodes_by_name.items()
    }


@handler
async def dial_failures(context: Context, request: requests.GetDialFailures) -> dict[str, str]:
    return {address: connector.last_cause for address, connector in context.nodes.connectors.items()}


@handler
async def explain_misfit(context: Context, request: requests.ExplainMisfit) -> str:
    return context.core.refusal(request.profile)


@handler
async def drain(context: Context, request: requests.DrainNodes) -> None:
    context.nodes.drain_nodes(request.nodes, request.draining)
    await context.commit()


@handler
async def add_nodes(context: Context, request: requests.AddNodes) -> None:
    def add(then: Callable[[None], object], failed: Failed) -> None:
        context.nodes.add_nodes(parse_nodes(request.nodes), partial(then, None), failed)

    await context.result_of(add)
    await context.commit()


@handler
async def remove_nodes(context: Context, request: requests.RemoveNodes) -> None:
    context.nodes.remove_nodes(request.nodes)
    await context.commit()


@handler
async def set_slots(context: Context, request: requests.SetSlots) -> None:
    context.nodes.set_slots(request.rule)
