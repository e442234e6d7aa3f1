"""Run `python -m pipeline ARGUMENTS` against a Ray head and a second node, both on loopback.

    unshare --net --map-root-user python benchmarks/ray_cluster.py -m launcher=ray seed=0,1

Ray asks cloud metadata addresses about itself when it starts, so this refuses to run anywhere but
in a network namespace that has nothing but loopback.
"""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from pipeline import processes

RAY, HEAD = str(Path(sys.executable).with_name("ray")), "127.0.0.1:6379"


def main() -> int:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        raise SystemExit("Run this inside `unshare --net`, where there is only loopback.")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        os.environ.update(
            RAY_ADDRESS=HEAD,
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=os.urandom(16).hex(),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_TMPDIR=home,
        )
        # As on other machines, the nodes have none of this shell's MLflow settings.
        bare = {key: value for key, value in os.environ.items() if not key.startswith("MLFLOW_")}
        node = [RAY, "start", "--block", "--node-ip-address=127.0.0.1", "--num-cpus=1"]
        node.append(f"--object-store-memory={2**27}")
        for role in (["--head", "--port=6379", "--include-dashboard=false"], [f"--address={HEAD}"]):
            log = stack.enter_context(tempfile.NamedTemporaryFile())
            process = processes.start(node + role, env=bare, stdout=log, stderr=log)
            stack.callback(processes.stop, process, 20)
            stack.callback(process.terminate)
            while b"Ray runtime started" not in (text := Path(log.name).read_bytes()):
                if process.poll() is not None:
                    raise SystemExit(text.decode())
                time.sleep(0.2)
        return subprocess.run([sys.executable, "-m", "pipeline", *sys.argv[1:]]).returncode


if __name__ == "__main__":
    sys.exit(main())
