"""torchrun for one machine, on loopback: `python -m picoverl.cli.torchrun [OPTIONS] SCRIPT ...`.

torchrun's store listens on every interface, whatever address it is given. But it shares a store
that its process already has on the same port, and that one can be given a socket of our choosing.
"""

import os
import socket
import sys
import uuid

import torch.distributed.run
from torch.distributed import TCPStore

HOST = "127.0.0.1"


def torchrun(arguments: list[str]) -> None:
    """Run torchrun with these arguments, and with its store on a free port of loopback."""
    # Give the ranks time to save after a signal. An older torchrun ignores this.
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "3600")
    listener = socket.create_server((HOST, 0))
    _, port = listener.getsockname()
    store = TCPStore(
        HOST, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach()
    )
    rendezvous = [f"--master-addr={HOST}", f"--master-port={port}", f"--rdzv-id={uuid.uuid4()}"]
    torch.distributed.run.main([*rendezvous, *arguments])
    del store  # it has to stay open until here


if __name__ == "__main__":
    torchrun(sys.argv[1:])
