"""Warns of nodes' certificates that are about to expire."""

from jobmesh.controller.core.model import Node


def certificate_warning(node: Node) -> str:
    if node.link.certified_until is None:
        return ""
    from jobmesh.protocols.net.credentials import expiry_warning  # A mesh without TLS never loads it.

    return expiry_warning(f"{node.name}'s certificate", node.link.certified_until)
