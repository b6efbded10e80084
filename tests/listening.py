"""Reads which sockets a process tree listens on."""

import contextlib
import ipaddress

import harness
import psutil

CHOSEN_BY_USERS = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME", "VLLM_HOST_IP")


def environment():
    """Return the environment of a user who has named no interface."""
    return {k: x for k, x in harness.environment().items() if k not in CHOSEN_BY_USERS}


def addresses(process):
    found = set()
    with contextlib.suppress(psutil.Error):
        for each in [process, *process.children(recursive=True)]:
            with contextlib.suppress(psutil.Error):
                sockets = each.net_connections("tcp")
                found |= {tuple(x.laddr) for x in sockets if x.status == psutil.CONN_LISTEN}
    return found


def assert_loopback(found):
    assert found
    assert [
        (host, port) for host, port in found if not ipaddress.ip_address(host).is_loopback
    ] == []
