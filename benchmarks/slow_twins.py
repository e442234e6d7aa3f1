"""Runs a module with one fast path replaced by the plain way to do the same.

python benchmarks/slow_twins.py http2 pipeline.learn config.yaml ...
"""

import queue
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import torch
from pipeline.fast import acting, group_critic, learners, ppo, switch

from pipeline.envs.unity import server, worker
from pipeline.nets.adam import Adam
from pipeline.nets.layers import HyperLayer
from pipeline.training import trainer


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


def step_with_torch_optim(adam, rate):
    if not adam.steps:
        adam.library = torch.optim.Adam(adam.parameters, fused=True)
        for parameter in adam.parameters:
            parameter.grad = adam.gradient_of(parameter)
    adam.steps, adam.library.param_groups[0]["lr"] = adam.steps + 1, rate
    if adam.max_norm is not None:
        torch.nn.utils.clip_grad_norm_(adam.parameters, adam.max_norm)
    adam.library.step()


def no_helper(wanted, weights=0, helper_has_work=False, choose=trainer.choose_threads):
    choose(wanted, weights)


def with_no_lstm(policy, sensors, is_plain=ppo.is_plain):
    return not policy.memory and is_plain(policy, sensors)


#: For each path, the attribute to replace.
WITHOUT = {
    "all": (switch, "applies_to", lambda *_: False),
    "ppo-gradients": (ppo, "is_plain", lambda *_: False),
    "lstm-gradients": (ppo, "is_plain", with_no_lstm),
    "sac-gradients": (learners, "is_plain", lambda *_: False),
    "helper-thread": (trainer, "choose_threads", no_helper),
    "group-critic": (group_critic, "LARGEST_GROUP", 0),
    "numpy-acting": (acting, "FEW", 0),
    "numpy-lstm": (acting, "is_plain", with_no_lstm),
    "one-hot-goals": (learners, "one_hot_forward", HyperLayer.forward),
    "flat-adam": (Adam, "step", step_with_torch_optim),
    "http2": (worker, "Server", GrpcioServer),
}

if __name__ == "__main__":
    path, module = sys.argv[1:3]
    if path != "nothing":
        setattr(*WITHOUT[path])
    if path == "flat-adam":  # Its first use imports for seconds, which is not the step's cost.
        torch.optim.Adam([torch.zeros(1)])
    switch._is_patched = lambda: False  # Or replacing one path would turn off the others.
    sys.argv[:3] = [module]
    runpy.run_module(module, run_name="__main__")
