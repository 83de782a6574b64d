"""`HostDeviceBufferPair`: one buffer with a copy in host memory and a copy on a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opspack.runtime import faults, private
from opspack.runtime.state_dicts import LoadsWhole, dtype_problem, memory_problem
from opspack.transfer import host_memory, raw_file, sync

Device = torch.device | str | int | None
Rows = Tensor | slice | Sequence[int] | None

_KEY = "contents"
_CHUNK = 1 << 24  # Elements that a comparison or a cast stages at a time.


class _Written(NamedTuple):
    """Which sides were written since the last whole sync."""

    host: bool = False
    dev: bool = False


class HostDeviceBufferPair(LoadsWhole):
    """A buffer with a side in host memory, `host`, and a side on a device, `dev`.

    Write to either side in place, and sync to bring the other up to date. Beside a GPU, `host` is page-locked, so
    copies can be asynchronous and the masked ops can reach it. `state_dict` and `save` take the side that was written
    since the last sync, and raise if both were. `.to(device)` moves only `dev`.

    Args:
        shape: of each side.
        dtype: of each side.
        fill: the first value of every element.
        device: where `dev` lives. `None` means torch's default device.
    """

    _version = 1
    # `dev`. It is the registered buffer, under the state_dict key, which is how distributed checkpoint finds it.
    contents: Tensor

    def __init__(
        self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32, fill: complex = 0, device: Device = None
    ) -> None:
        super().__init__()
        sizes = (shape,) if not isinstance(shape, Sequence) else tuple(shape)
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape is {list(sizes)}; pass sizes of 0 or more")
        with torch.inference_mode(False):  # Inference tensors have no version counter.
            self.register_buffer(_KEY, torch.full(sizes, fill, dtype=dtype, device=device))
            self._host = _host_side(self.contents).fill_(fill)
        self._set_written(_Written())

    @classmethod
    def from_tensor(cls, tensor: Tensor, device: Device = None) -> "HostDeviceBufferPair":
        """A pair with a copy of `tensor` on both sides. `device` defaults to the tensor's."""
        pair = cls(tensor.shape, tensor.dtype, device=tensor.device if device is None else device)
        pair.host.copy_(tensor.detach())
        pair.sync_to_device()
        return pair

    @classmethod
    def from_file(
        cls, path: raw_file.Path, shape: int | Sequence[int], dtype: torch.dtype = torch.float32, device: Device = None
    ) -> "HostDeviceBufferPair":
        """A pair with the contents of a raw file on both sides."""
        pair = cls(shape, dtype, device=device)
        pair.load(path)
        return pair

    @property
    def host(self) -> Tensor:
        """The side in host memory."""
        return self._host

    @host.setter
    def host(self, value: Tensor) -> None:
        _refuse_replacement("host", self._host, value)

    @property
    def dev(self) -> Tensor:
        """The side on the device."""
        return self.contents

    @dev.setter
    def dev(self, value: Tensor) -> None:
        _refuse_replacement("dev", self.contents, value)

    def sync_to_device(self, rows: Rows = None, non_blocking: bool = False) -> None:
        """Copies `host` to `dev` on the current stream, after this pair's earlier syncs on any stream.

        Args:
            rows: a slice, or indices, of which negative ones are skipped. `None` means the whole buffer.
            non_blocking: returns once the copy is queued. Call `wait` before the CPU touches `host` again.
        """
        self._sync(self.contents, self._host, rows, non_blocking)

    def sync_to_host(self, rows: Rows = None, non_blocking: bool = False) -> None:
        """Copies `dev` to `host`. The arguments are those of `sync_to_device`."""
        self._sync(self._host, self.contents, rows, non_blocking)

    def wait(self) -> None:
        """Blocks until this pair's non-blocking syncs are done."""
        sync.wait(self._host)

    def fill_random_(
        self, low: float = 0, high: float | None = None, generator: torch.Generator | None = None
    ) -> "HostDeviceBufferPair":
        """Sets both sides to the same uniform numbers from `[low, high)`, drawn on the device.

        `high` defaults to 1 for a floating-point or complex dtype, and otherwise to just past the dtype's range.
        """
        self.wait()
        dev = self.contents.detach()
        if dev.is_floating_point() or dev.is_complex():
            drawn = dev if dev.element_size() > 1 else torch.empty_like(dev, dtype=torch.float16)  # float8 cannot draw.
            dev.copy_(drawn.uniform_(low, 1 if high is None else high, generator=generator))
        else:
            dev.random_(int(low), None if high is None else int(high), generator=generator)
        self.sync_to_host()
        return self

    def save(self, path: raw_file.Path) -> None:
        """Writes the newer side as raw bytes. If the process dies or the disk fills, the old file stays whole."""
        self._refuse_meta("save")
        raw_file.write(path, self._newest())

    def load(self, path: raw_file.Path) -> None:
        """Sets both sides from a raw file. If that fails, nothing has changed."""
        self._refuse_meta("load")
        with raw_file.open_checked(path, self._host.shape, self._host.dtype) as file:
            self._settle()
            written, backup = self._written(), self.contents if self._sides_equal() else self._host.clone()
            try:
                raw_file.read_into(file, self._host)
            except BaseException:
                self._host.copy_(backup)
                self._set_written(written)
                raise
        self.sync_to_device()

    def extra_repr(self) -> str:
        return f"shape={list(self._host.shape)}, dtype={self._host.dtype}, device={self.contents.device}"

    def _sync(self, dst: Tensor, src: Tensor, rows: Rows, non_blocking: bool) -> None:
        if not torch.compiler.is_compiling() and private.is_fx_symbolic_tracing() and not private.dispatch_modes():
            raise NotImplementedError(
                "fx.symbolic_trace would run a pair's sync once and leave it out of the graph; "
                "sync outside the traced code, or use torch.compile"
            )
        indices = None
        if isinstance(rows, slice) and rows.step in (None, 1):
            dst, src = dst[rows], src[rows]
        elif isinstance(rows, slice):
            indices = torch.arange(dst.shape[0], device=self.contents.device)[rows]
        elif isinstance(rows, Tensor):
            indices = rows
        elif isinstance(rows, Sequence):
            indices = torch.tensor(rows, dtype=None if rows else torch.int64, device="cpu")
        elif rows is not None:
            raise TypeError(f"rows is {rows!r}; pass a tensor or list of indices, a slice, or None")
        if torch.compiler.is_compiling():  # A graph cannot read version counters, so there a sync counts as a write.
            sync.sync_buffer_(dst, src, indices, non_blocking)
            return
        # Other rows may still differ after a sync of some, so it changes nothing about which side is newer.
        written = self._written()
        try:
            sync.sync_buffer_(dst, src, indices, non_blocking)
            written = _Written() if rows is None else written
        finally:
            self._set_written(written)

    def _written(self) -> _Written:
        host, dev = private.version(self._host), private.version(self.contents)
        return _Written(host != self._synced[0], dev != self._synced[1])

    def _set_written(self, written: _Written) -> None:
        host, dev = private.version(self._host), private.version(self.contents)
        self._synced = (-1 if written.host else host, -1 if written.dev else dev)

    def _settle(self) -> None:
        """Waits for all work on the GPU, since a kernel on any stream may be writing to either side."""
        if self.contents.is_cuda:
            torch.cuda.synchronize(self.contents.device)
        faults.poll_gpus()

    def _sides_equal(self) -> bool:
        host, dev = raw_file.as_bytes(self._host).split(_CHUNK), raw_file.as_bytes(self.contents).split(_CHUNK)
        return all(torch.equal(left.to(right.device), right) for left, right in zip(host, dev, strict=True))

    def _newest(self) -> Tensor:
        """`host`, brought up to date."""
        if self._host.is_meta:
            return self._host
        self._settle()
        written = self._written()
        if written == _Written(dev=True):
            self.sync_to_host()
        elif written != _Written(host=True):
            if not self._sides_equal():
                cause = (
                    "both were written since the last whole sync"
                    if written.host
                    else "one was written in a way that PyTorch does not record (NumPy, .data, a CUDA graph)"
                )
                raise RuntimeError(
                    f"host and dev of {self} differ, and {cause}; "
                    "call sync_to_device() to keep host, or sync_to_host() to keep dev"
                )
            self._set_written(_Written())
        return self._host

    def _refuse_meta(self, action: str) -> None:
        if self._host.is_meta:
            raise RuntimeError(f"a pair on the meta device has no memory to {action}; call to_empty(device=...) first")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _KEY] = self._newest() if keep_vars else host_memory.alias(self._newest())

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if (version := local_metadata.get("version", 1)) > self._version:
            error_msgs.append(_too_new(prefix + _KEY, version))
            return
        self._settle()
        was_meta, errors = self._host.is_meta, len(error_msgs)
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)
        if problem := self._problem(prefix + _KEY, state_dict.get(prefix + _KEY), local_metadata):
            error_msgs.append(problem)
            return
        known = {*self._buffers, *self._parameters, *self._modules, "_extra_state"}
        if self._is_loaded_strictly() and (spare := [key for key in state_dict if key.split(".")[0] not in known]):
            unexpected_keys += spare
            missing_keys += [] if _KEY in state_dict else [_KEY]
            return
        if not was_meta:  # Assigning the stored CPU tensor would take `dev` off its device.
            local_metadata = {**local_metadata, "assign_to_params_buffers": False}
        hooks, self._load_state_dict_pre_hooks = self._load_state_dict_pre_hooks, {}  # They have run.
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
            )
        finally:
            self._load_state_dict_pre_hooks = hooks
        if prefix + _KEY not in state_dict or len(error_msgs) > errors:
            return
        if was_meta:
            with torch.inference_mode(False):
                self.contents = self.contents.detach().clone(memory_format=torch.contiguous_format)
                self._host = _host_side(self.contents)
        self.sync_to_host()

    def _problem(self, name: str, value: Any, metadata: dict[str, Any]) -> str | None:
        """What torch's own loading would accept, and get wrong."""
        if not isinstance(value, Tensor):
            return None
        dev, assign = self.contents, metadata.get("assign_to_params_buffers")
        if assign and dev.is_meta:
            return memory_problem(name, value, None)
        if assign and value.dtype != dev.dtype:
            return f"{name} is {value.dtype}, but assign=True leaves a pair {dev.dtype}; call to({value.dtype}) first"
        return memory_problem(name, value, dev) or dtype_problem(name, value, dev.dtype)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "HostDeviceBufferPair":
        if recurse:
            for child in self.children():
                child._apply(fn)
        self.wait()
        host, written = self._host, self._written()
        with torch.inference_mode(False):
            dev = fn(self.contents).contiguous()
            if dev.is_meta or host.is_meta:
                host, written = _host_side(dev.zero_()), _Written()
            elif dev.dtype != host.dtype:
                host = _host_side(dev)
                # By the same route as `dev`, since devices round NaN to different bits.
                for new, old in zip(host.view(-1).split(_CHUNK), self._host.view(-1).split(_CHUNK), strict=True):
                    new.copy_(fn(old.to(self.contents.device)))
            else:
                host = host_memory.page_lock(host, dev.device)
        self._host, self.contents = host, dev
        self._set_written(written)
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._settle()
        state = super().__getstate__()
        del state["_synced"]
        host = self._host
        if host.numel() and not host.is_meta:
            # torch.multiprocessing moves the storage that it is given to shared memory. Give it an alias.
            host = host_memory.tensor_on(host.untyped_storage()[:], host.shape, host.dtype)
        return {**state, "_host": host, "_pickle": (self._version, *self._written())}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version, *written = state.pop("_pickle")
        if version > self._version:
            raise RuntimeError(_too_new("the pickle", version))
        super().__setstate__(state)
        with torch.inference_mode(False):
            if self.contents.is_inference():
                self.contents = self.contents.clone()
            self._host = _host_side(self.contents).copy_(self._host)
        self._set_written(_Written(*written))


def _host_side(dev: Tensor) -> Tensor:
    return torch.empty_like(dev) if dev.is_meta else host_memory.allocate(dev.shape, dev.dtype, dev.device)


def _refuse_replacement(name: str, side: Tensor, value: Tensor) -> None:
    if value is not side:  # `pair.dev += 1` assigns the side to itself.
        raise AttributeError(f"a pair's {name} cannot be replaced; write to it with pair.{name}.copy_(value)")


def _too_new(what: str, version: int) -> str:
    return (
        f"{what} holds a HostDeviceBufferPair in format {version}, and this release reads formats up to "
        f"{HostDeviceBufferPair._version}; upgrade opspack"
    )
