"""Runs a module with one hand-written piece replaced by the plain way to do the same.

python benchmarks/slow_twins.py http2 pipeline.learn config.yaml ...
"""

import queue
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import torch

from pipeline.envs.unity import server, worker
from pipeline.nets.adam import Adam
from pipeline.nets.layers import HyperLayer


class GrpcioServer:
    """Enough of `server.Server` for a game that does not fail."""

    disconnected = False

    def __init__(self, host, port, requests, deliver):
        import grpc

        self._deliver, replies = deliver, queue.SimpleQueue()
        self.reply = replies.put

        def exchange(request, context):
            self._deliver(request)
            return replies.get()

        _, service, method = server.METHOD.split("/")
        methods = {method: grpc.unary_unary_rpc_method_handler(exchange)}
        handlers = [grpc.method_handlers_generic_handler(service, methods)]
        self._server = grpc.server(ThreadPoolExecutor(1), handlers)
        self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self._server.start()

    def request_quit(self, patience):
        self.reply(server._QUIT)

    def close(self):
        self._server.stop(1).wait()


def descend_with_torch_optim(adam, loss, step):
    if not hasattr(adam, "library"):
        adam.library = torch.optim.Adam(adam.parameters, fused=True)
    adam.library.zero_grad()
    loss.backward(inputs=adam.parameters)
    if adam.max_norm is not None:
        torch.nn.utils.clip_grad_norm_(adam.parameters, adam.max_norm)
    adam.library.step()


#: For each piece, the attribute to replace.
WITHOUT = {
    "one-hot-goals": (HyperLayer, "_has_few_kinds", lambda *_: False),
    "flat-adam": (Adam, "descend", descend_with_torch_optim),
    "http2": (worker, "Server", GrpcioServer),
}

if __name__ == "__main__":
    path, module = sys.argv[1:3]
    if path != "nothing":
        setattr(*WITHOUT[path])
    if path == "flat-adam":  # Its first use imports for seconds, which is not the step's cost.
        torch.optim.Adam([torch.zeros(1)])
    sys.argv[:3] = [module]
    runpy.run_module(module, run_name="__main__")
