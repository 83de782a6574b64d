"""Serves a package's calls in this process. Its edited graph runs in Python, which saves AOTInductor's compile."""

import contextlib
import ctypes
import os

import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves, tree_map_only

from opspack.serving import machine
from opspack.serving.folder import Contents

HANDLER = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class Refused(Exception):
    pass


def call(name, *arguments):
    function = getattr(machine.library(), f"opspack_{name}")
    function.restype = ctypes.c_char_p
    if error := function(*(os.fsencode(own) if isinstance(own, os.PathLike) else own for own in arguments)):
        raise Refused(error.decode())


class Function(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.held = function, torch.nn.ModuleList(modules)

    def forward(self, arguments):
        return self.function(*self.held, *arguments)


def export(model, *example):
    """The first size of each tensor is dynamic."""
    shapes = tree_map_only(torch.Tensor, lambda own: {0: Dim.AUTO}, example)
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        return torch.export.export(model, example, dynamic_shapes=shapes)


class Loaded:
    def __init__(self, program, folder):
        folder.mkdir()
        (contents := Contents(program)).write(folder)
        self.folder, self.module = folder, contents.graph.module

    def __enter__(self):
        call("load", self.folder)
        return self

    def __exit__(self, *_):
        call("unload", self.folder)

    @torch.no_grad()
    def __call__(self, *arguments):
        # A handle points to a tensor, which is the address of its implementation.
        tensors = [ctypes.c_void_p(own._cdata) for own in tree_leaves(arguments) if isinstance(own, torch.Tensor)]
        handles = (ctypes.c_void_p * len(tensors))(*map(ctypes.addressof, tensors))
        call("begin", self.folder, handles, ctypes.c_size_t(len(tensors)))
        try:
            return self.module.forward(*arguments)  # Without torch's own checks, as AOTInductor runs it.
        finally:
            call("end")

    def apply(self, delta):
        delta.save(path := self.folder.with_name("delta"))
        call("apply", self.folder, path, None, None)


@contextlib.contextmanager
def collected_warnings():
    messages = []
    machine.library().opspack_on_warning(handler := HANDLER(lambda message: messages.append(message.decode())))
    try:
        yield messages
    finally:
        machine.library().opspack_on_warning(None)
        del handler
