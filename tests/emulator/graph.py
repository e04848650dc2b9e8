"""CUDA graphs: a capture notes each kernel with its arguments, and a replay runs no other code."""

import functools
import types

import torch
from torch.utils._pytree import tree_leaves

WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__iand__", "__ior__"}


class Graph:
    capturing = None

    def capture_begin(self, pool, capture_error_mode):
        assert not Graph.capturing
        Graph.capturing, self.nodes, self.held = self, [], []

    def capture_end(self):
        Graph.capturing = None
        assert self.nodes, "torch warns of an empty graph"

    def replay(self):
        with torch._C.DisableTorchFunction():
            for node in self.nodes:
                node()

    @staticmethod
    def call(name, function, args, kwargs):
        """One of torch's functions. In a capture it may still run, to give its result a shape."""
        work = functools.partial(function, *args, **kwargs)
        if not Graph.capturing:
            return work()
        if name in WRITES or "out" in kwargs or (name.endswith("_") and name[0] != "_"):
            Graph.capturing.nodes.append(work)
            return kwargs.get("out", args[0])
        if name == "_scaled_mm":  # Its stand-in checks operands that no kernel has written yet.
            result = torch.empty(len(args[0]), args[1].shape[1], dtype=kwargs["out_dtype"])
        else:
            result = work()
        given = {memory_of(t) for t in tensors_in((args, kwargs))}
        if "empty" in name:  # A kernel's handle may have only its address.
            Graph.capturing.held.append(result)
        elif any(memory_of(t) not in given for t in tensors_in(result)):
            Graph.capturing.nodes.append(functools.partial(redo, work, tensors_in(result)))
        return result


def tensors_in(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


def memory_of(tensor):
    return tensor.untyped_storage().data_ptr()


def redo(work, results):
    for kept, new in zip(results, tensors_in(work()), strict=True):
        kept.copy_(new)


def captured(kernel):
    @functools.wraps(kernel)
    def launch(*positional, **arguments):
        if Graph.capturing and "stream" in arguments:
            return Graph.capturing.nodes.append(functools.partial(kernel, **arguments))
        return kernel(*positional, **arguments)

    return launch


def captured_module(extension):
    module = types.ModuleType(extension.__name__)
    for name, value in vars(extension).items():
        setattr(
            module, name, captured(value) if isinstance(value, types.BuiltinFunctionType) else value
        )
    return module
