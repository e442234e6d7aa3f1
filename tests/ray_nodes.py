"""A Ray cluster on loopback, for a network namespace that has nothing else.

Ray asks cloud metadata addresses about itself when it starts, so this refuses to run elsewhere.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from pipeline.system import processes

HEAD = "127.0.0.1:6379"


def isolated():
    return sys.platform == "linux" and [name for _, name in socket.if_nameindex()] == ["lo"]


@contextmanager
def cluster(head_cpus):
    """Gives a function that starts another node with so many CPUs, and returns its process."""
    if not isolated():
        raise SystemExit("Run this inside `unshare --net`, where there is only loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        variables = dict(
            RAY_ADDRESS=HEAD,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=os.urandom(16).hex(),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_TMPDIR=home,
        )
        stack.enter_context(patch.dict(os.environ, variables))
        # As on other machines, the nodes have none of this shell's MLflow settings.
        bare = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}

        def node(cpus, role=(f"--address={HEAD}",)):
            command = [str(Path(sys.executable).with_name("ray")), "start", "--block", *role]
            command += [
                "--node-ip-address=127.0.0.1",
                f"--num-cpus={cpus}",
                f"--object-store-memory={2**28}",
            ]
            log = stack.enter_context(tempfile.NamedTemporaryFile())
            process = processes.start(command, env=bare, stdout=log, stderr=log)
            stack.callback(processes.stop, process, 20)
            stack.callback(process.terminate)
            while b"Ray runtime started" not in (text := Path(log.name).read_bytes()):
                if process.poll() is not None:
                    raise SystemExit(text.decode())
                time.sleep(0.2)
            return process

        node(head_cpus, ("--head", "--port=6379", "--include-dashboard=false"))
        yield node
