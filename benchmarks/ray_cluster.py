"""Run `python -m pipeline ARGUMENTS` against a Ray head and a second node, both on loopback.

unshare --net --map-root-user python benchmarks/ray_cluster.py -m launcher=ray seed=0,1
"""

import subprocess
import sys

from common import PLAYER

sys.path.append(str(PLAYER.parent))
from ray_nodes import cluster

if __name__ == "__main__":
    with cluster(head_cpus=1) as node:
        node(cpus=1)
        code = subprocess.run([sys.executable, "-m", "pipeline", *sys.argv[1:]]).returncode
    sys.exit(code)
