"""Launches Triton kernels. In Python that is left to Triton; a package gets the binary, and a step that launches it."""

import struct
from typing import Any

import torch
from torch import Tensor

from opspack.runtime.plans.tape import Binary, C, Declined, Symbol, Tape, current, refuse

_WARP, _ALIGNMENT, _INT32 = 32, 16, range(-(2**31), 2**31)
_HIDDEN_PARAMETERS = 2  # Triton appends pointers to scratch memory, which these kernels do not use.


def decline_plans() -> None:
    """A launcher calls this first."""
    if current.tape is not None and not current.tape.is_portable:
        refuse("Triton launches its own kernels")


def launch(kernel: Any, programs: int, like: Tensor, /, *args: Any, **options: Any) -> None:
    """`kernel[(programs,)](*args, **options)`, on the device of `like`. The options are all compiled in."""
    with torch.cuda.device(like.device.index if like.is_cuda else -1):
        if current.tape is None:
            kernel[(programs,)](*args, **options)
        else:
            _record(current.tape, kernel, programs, args, options)


def _stand_in(argument: Any, specializes: bool) -> Any:
    """A value for which Triton compiles a kernel that suits all values of `argument` on this way."""
    if isinstance(argument, Tensor):
        if argument.data_ptr() % _ALIGNMENT:
            raise Declined("a Triton kernel would get a tensor that is not aligned")
        return argument.dtype
    if not isinstance(argument, Symbol):
        return argument
    if not _INT32.start <= argument < _INT32.stop:
        raise ValueError(f"a size is {argument}, over the limit of {_INT32.stop - 1:,} in a package; split the batch")
    certainly_aligned = type(rest := argument % _ALIGNMENT) is int and rest == 0
    return _ALIGNMENT if specializes and certainly_aligned else _ALIGNMENT + 1


def _word(argument: Any, kind: str) -> Any:
    if isinstance(argument, Tensor):
        return argument.data_ptr()
    return struct.unpack("i", struct.pack("f", argument))[0] if kind == "fp32" else argument


def _record(tape: Tape, kernel: Any, programs: int, args: tuple[Any, ...], options: dict[str, Any]) -> None:
    parameters = list(zip(kernel.params, args, strict=False))
    if any(own.is_constexpr and isinstance(argument, Symbol) for own, argument in parameters) or any(
        isinstance(value, Symbol) for value in options.values()
    ):
        raise Declined("its kernel is compiled for a size that is dynamic here; export that size as a constant")
    stand_ins = [_stand_in(argument, not own.do_not_specialize) for own, argument in parameters]
    compiled = kernel.warmup(*stand_ins, grid=(1,), **options)
    compiled.run  # noqa: B018  (It loads the kernel, and so raises `OutOfResources` as a launch would.)
    about, kinds = compiled.metadata, compiled.src.signature
    if about.global_scratch_size or about.profile_scratch_size or about.num_ctas != 1:
        raise Declined("its Triton kernel needs scratch memory or clusters")
    words = [_word(argument, kinds[own.name]) for own, argument in parameters if kinds[own.name] != "constexpr"]
    number = tape.link(Binary(compiled.asm["cubin"], about.name, True, about.shared))
    grid = tape.symbol(programs).register, tape.symbol(about.num_warps * _WARP).register
    tape.step(C.kLaunchTriton, 0, 0, 0, *grid, number, *tape.registers([*words, *[0] * _HIDDEN_PARAMETERS]))
