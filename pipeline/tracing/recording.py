"""Running a function as plain torch, and writing down each operator that it calls.

torch's `make_fx` does this too, but takes two seconds to load, and then does not say which
tensors the function changed.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.tracing.arguments import Arguments
from pipeline.tracing.elementwise import ELEMENTWISE
from pipeline.tracing.guards import Guards
from pipeline.tracing.operators import RULES
from pipeline.tracing.views import ANY_LENGTH, CONSTANT, DRAW, Call, TensorView, UntraceableError

Results = dict[str, Tensor | float]

#: These only give another view of the same storage, though their schemas do not say so.
_VIEWS = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
    *("detach_", "squeeze_", "t_", "transpose_", "unsqueeze_"),
}
#: Their results depend on no tensor's values.
_UNSET = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FACTORIES = _UNSET | {
    *("arange", "eye", "full", "full_like", "linspace", "new_full", "new_ones", "new_zeros"),
    *("ones", "ones_like", "scalar_tensor", "zero_", "zeros", "zeros_like"),
}
_DRAWS = {"exponential_", "normal_", "rand", "rand_like", "randn", "randn_like", "uniform_"}
_READING = {"_local_scalar_dense", "equal", "masked_select", "nonzero"}
_TO_PYTHON = {Tensor.numpy, Tensor.tolist, Tensor.__array__}
_SIZES = {Tensor.__len__, Tensor.size, Tensor.numel, Tensor.shape.__get__}  # type: ignore[attr-defined]
_USES_THE_WHOLE = "computes with the whole rollout, and not with rows of it"
_LARGEST_STATE = 2**24  # bytes


@dataclass
class Program:
    """What a function did. If it does the same with other arguments, their programs are equal."""

    inputs: list[TensorView] = field(default_factory=list)  # one for each leaf of the arguments
    states: dict[int, int] = field(default_factory=dict)  # storages that were there, by address
    calls: list[Call] = field(default_factory=list)
    results: dict[str, TensorView | float] = field(default_factory=dict)


class Recording(TorchDispatchMode):
    """The function runs once and has its effects, whether or not it turns out to be traceable."""

    def __init__(self, function: Callable[..., Results], arguments: Arguments) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.program, self.guards = Program(), Guards(getattr(function, "__self__", function))
        self.obstacle: str | None = None  # the first thing that a graph could not do
        self.owners: list[Tensor] = []  # a tensor of each state
        self.states: dict[int, Tensor] = {}  # each one's whole storage
        self.before: dict[int, Tensor] = {}  # what those held that the function changed
        self.draws: list[tuple[Callable[[], Tensor], Tensor]] = []  # how, and what was drawn
        self._numbers: dict[int, int] = {}  # of the storages, by address
        self._alive: list[Tensor] = []  # So that no address is used twice.
        self._unrecorded: set[int] = set()  # the addresses of what was made after an obstacle
        self._depth = 0  # of operators that are being run as simpler ones
        self._any_length: dict[int, TensorView] = {}
        leaves = [self._input(arguments, place) for place in range(len(arguments.leaves))]
        random_state = torch.get_rng_state()
        try:
            with self.guards.watching(), _PythonWatch(self), self:
                self.results = function(*arguments.rebuilt(leaves))
        except Exception as error:  # If the fault is the function's own, it comes again.
            self.obstacle = f"it raised {error!r} when it was traced"
            self.undo()
            torch.set_rng_state(random_state)
            self.results = function(*arguments.args)
        else:
            self._finish()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise torch imports its compiler, which takes seconds.

    def undo(self) -> None:
        for number, values in self.before.items():
            self.states[number].copy_(values)

    def refuse(self, what: str) -> None:
        self.obstacle = self.obstacle or f"{_caller()} {what}"

    def has_any_length(self, tensor: Tensor) -> bool:
        return self._numbers.get(tensor.untyped_storage().data_ptr()) in self._any_length

    def _input(self, arguments: Arguments, place: int) -> Any:
        """The leaf in a storage of its own, so that a use of that storage is a use of this leaf."""
        leaf, any_length = arguments.leaves[place], place in arguments.any_length
        if isinstance(leaf, np.ndarray):
            tensor = torch.from_numpy(leaf := leaf.copy())
        elif isinstance(leaf, float):
            tensor = leaf = torch.tensor(leaf, dtype=torch.float32)
        else:
            is_new = leaf.untyped_storage().data_ptr() not in self._numbers
            is_whole = leaf.is_contiguous() and not leaf.storage_offset()
            if not (any_length and is_new and is_whole):  # Those may be large.
                leaf = leaf.clone(memory_format=torch.contiguous_format)
            tensor = leaf
        view = self._view(tensor)
        if any_length:
            self._any_length[view.storage] = view
            view = view._replace(shape=(ANY_LENGTH, *view.shape[1:]))
        self.program.inputs.append(view)
        return leaf

    def _finish(self) -> None:
        if name := self.guards.changed():
            self.obstacle = f"it changes '{name}', which is no tensor"
        for name, value in self.results.items():
            is_tensor = isinstance(value, Tensor)
            self.program.results[name] = self._described(value) if is_tensor else float(value)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        self._keep_what_changes(func, args, kwargs)
        if not self.obstacle:
            try:
                return self._record(func, name, args, kwargs)
            except UntraceableError as error:
                self.refuse(str(error))
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not (func.is_view or func._schema.is_mutable):
            self._unrecorded.add(result.untyped_storage().data_ptr())
        return result

    def _record(self, func: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises only before the operator has run."""
        if name == "lift_fresh":  # A tensor that was just made from Python's or NumPy's values.
            return self._lift(args[0])
        if func.is_view or name in _VIEWS:
            self._register(args[0])
            return func(*args, **kwargs)
        if name in _FACTORIES:
            result = func(*args, **kwargs)
            return self._constant(result.zero_() if name in _UNSET else result)
        if name in _DRAWS:
            return self._draw(func, args, kwargs)
        if name in _READING:
            raise UntraceableError("reads a tensor's value")
        operator = name.removesuffix("_")
        if operator not in RULES and operator not in ELEMENTWISE:
            return self._decompose(func, name, args, kwargs)
        by_rows = name == "index" and args[1][0] is not None
        gathers_rows = by_rows or (name == "index_select" and args[1] == 0)
        described = (self._described(args[0], gathers_rows), *self._described(args[1:]))
        options = {key: self._described(value) for key, value in kwargs.items() if key != "out"}
        result = func(*args, **kwargs)
        outputs = list(result) if isinstance(result, tuple) else [result]
        outputs += _undeclared_outputs(name, args)
        views = tuple(self._view(torch.empty(0) if each is None else each) for each in outputs)
        if any(view.size for view in views):
            self.program.calls.append(Call(operator, described, options, views))
        return result

    def _decompose(self, func: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Any:
        """Run an operator as the simpler ones that torch defines it by."""
        if name.startswith("_foreach_") and name.endswith("_"):
            single = getattr(torch.ops.aten, name.removeprefix("_foreach_"))
            with self:
                for i in range(len(args[0])):
                    single(
                        *(each[i] if isinstance(each, list) else each for each in args), **kwargs
                    )
            return None
        result = NotImplemented
        if func.namespace == "aten":
            for tensor in tree_leaves((args, kwargs)):
                if isinstance(tensor, Tensor):
                    self._register(tensor)
            self._depth += 1
            with self:
                result = decomposition_table.get(func, func.decompose)(*args, **kwargs)
            self._depth -= 1
        if result is NotImplemented:
            raise UntraceableError(f"uses {name.strip('_')}, which has no traced form")
        return result

    def _lift(self, tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() in self._numbers or not tensor.numel():
            return tensor
        if not storage.resizable():  # The memory is NumPy's.
            raise UntraceableError("computes with NumPy")
        return self._constant(tensor)

    def _constant(self, tensor: Tensor) -> Tensor:
        if tensor.numel():
            values = tensor.detach().numpy().tobytes()
            self.program.calls.append(Call(CONSTANT, (values,), {}, (self._view(tensor),)))
        return tensor

    def _draw(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Torch draws for the graph too, so that both use the same random numbers."""
        result = func(*args, **kwargs)
        templates = [each.clone() if isinstance(each, Tensor) else each for each in args]
        self.draws.append((partial(func, *templates, **kwargs), result.clone()))
        self.program.calls.append(Call(DRAW, (), {}, (self._view(result),)))
        return result

    def _keep_what_changes(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        written = _undeclared_outputs(name := func.overloadpacket.__name__, args)
        if func._schema.is_mutable and name not in _VIEWS:
            target = kwargs["out"] if "out" in kwargs else args[0]
            written += target if isinstance(target, list) else [target]
        for tensor in written:
            if tensor.untyped_storage().data_ptr() in self._unrecorded:
                continue
            state = self.states.get(number := self._register(tensor))
            if state is not None and number not in self.before and state.nbytes <= _LARGEST_STATE:
                self.before[number] = state.clone()
            if tensor.numel() and any(number == view.storage for view in self.program.inputs):
                self.refuse("changes an argument in place")

    def _register(self, tensor: Tensor) -> int:
        """Its storage's number. One that no operator here has made is part of the state."""
        storage = tensor.untyped_storage()
        is_new = tensor.numel() and storage.data_ptr() not in self._numbers
        if is_new and self._depth:  # Inside an operator, torch makes its constants unseen.
            self._constant(tensor)
        elif is_new:
            if storage.nbytes() > _LARGEST_STATE:
                self.refuse("has weights so large that a graph would only cost memory")
            number = self._view(tensor).storage
            self.program.states[number] = storage.data_ptr()
            whole = torch.empty(0, dtype=tensor.dtype).set_(storage)
            # In the tensor's own shape, if it can be, which saves the graph a node.
            self.states[number] = whole.view(tensor.shape if len(whole) == tensor.numel() else -1)
            self.owners.append(tensor)
        return self._numbers.get(storage.data_ptr(), -1)

    def _view(self, tensor: Tensor) -> TensorView:
        shape, number = tuple(tensor.shape), -1
        if not tensor.is_cpu:
            self.refuse(f"computes on {tensor.device}")
        if tensor.numel():
            address = tensor.untyped_storage().data_ptr()
            number = self._numbers.setdefault(address, len(self._numbers))
            self._alive.append(tensor)
        # Torch leaves any stride on an axis of length 1, which would make like views unequal.
        steps = zip(shape, tensor.stride(), strict=True)
        stride = tuple(step if size > 1 and number >= 0 else 0 for size, step in steps)
        return TensorView(number, tensor.dtype, shape, stride, int(tensor.storage_offset()))

    def _described(self, value: Any, gathers_rows: bool = False) -> Any:
        if isinstance(value, tuple | list):
            return tuple(self._described(item) for item in value)
        if not isinstance(value, Tensor):
            return value
        self._register(value)
        view = self._view(value)
        if view.size and view.storage in self._any_length:
            if not gathers_rows or view != self._any_length[view.storage]:
                raise UntraceableError(_USES_THE_WHOLE)
            return view._replace(shape=(ANY_LENGTH, *view.shape[1:]))
        return view


def _undeclared_outputs(name: str, args: tuple[Any, ...]) -> list[Tensor]:
    """Batch norm moves its running statistics, though its schema does not say so."""
    is_moving = name == "native_batch_norm" and args[5] and args[3] is not None
    return list(args[3:5]) if is_moving else []


class _PythonWatch(TorchFunctionMode):
    """Sees the calls that reach no operator."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func in _TO_PYTHON:
            self._recording.refuse("reads a tensor's value")
        if func in _SIZES and self._recording.has_any_length(args[0]):
            self._recording.refuse(_USES_THE_WHOLE)
        return func(*args, **kwargs or {})


def _caller() -> str:
    """The innermost line that is neither torch's nor this package's."""
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", __package__)):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}, line {frame.f_lineno}," if frame else "it"
