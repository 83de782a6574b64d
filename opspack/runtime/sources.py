"""Finds kernel sources in `csrc` and describes one specialisation of them."""

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar, cast

import torch

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds csrc inside the package; a checkout holds it beside the package.
CSRC = _PACKAGE / "csrc" if (_PACKAGE / "csrc").is_dir() else _PACKAGE.parent / "csrc"

_C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.uint8: "u8",
}
_SUFFIXES = (".py", ".pyc", ".txt", ".h", ".cpp", ".cu", ".cuh")
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_CONSTANT = re.compile(r"^constexpr \w+ (k[^;]+);", re.MULTILINE)
_ENUM = re.compile(r"^enum \w+ {([^}=]+)}", re.MULTILINE)

P = ParamSpec("P")
R = TypeVar("R")

Define = int | str | torch.dtype


class CompilerMissingError(RuntimeError):
    """This machine cannot compile a kernel that the cache lacks, or cannot load it. The message names the cure."""

    ops = ""
    """Which ops that concerns, if not all of a device's."""


class CompileError(RuntimeError):
    """A compiler rejected a kernel. The message is a heading, and then the compiler's log."""


def first_error(error: CompileError) -> str:
    """The line of the log that says most."""
    lines = str(error).strip().splitlines()
    lines = lines[1:] or lines
    return next((line for line in lines if "error" in line.lower()), lines[0]).strip()


def remembered(function: Callable[P, R]) -> Callable[P, R]:
    """`functools.cache`, which also keeps a `CompilerMissingError`, so that the reference does not pay for a search."""
    refusals: dict[Any, str] = {}

    def attempt(*args: P.args, **kwargs: P.kwargs) -> R:
        if (key := (args, *kwargs.items())) in refusals:
            raise CompilerMissingError(refusals[key])
        try:
            return function(*args, **kwargs)
        except CompilerMissingError as error:
            refusals[key] = str(error)
            raise

    return cast(Callable[P, R], functools.wraps(function)(functools.cache(attempt)))


@functools.cache
def fingerprint() -> str:
    """A hash of all of opspack's sources, which is the same wherever they are installed."""
    digest = hashlib.sha256()
    for root in _PACKAGE, CSRC, CSRC.parent / "meta":
        for folder, folders, names in os.walk(root, followlinks=True):
            folders[:] = sorted(set(folders) - {"__pycache__", "csrc", "meta"})
            for name in sorted(names):
                if name.endswith(_SUFFIXES) and not name.startswith("."):
                    with open(os.path.join(folder, name), "rb") as file:
                        digest.update(b"%b\0%b\0" % (os.fsencode(name), file.read()))
    return digest.hexdigest()


@functools.cache
def read_with_includes(path: str) -> dict[str, str]:
    """The text of `path` and of every file that it includes with quotes, by path below `csrc`."""
    files = {path: (CSRC / path).read_text(encoding="utf-8")}
    for include in _INCLUDE.findall(files[path]):
        files.update(read_with_includes(include))
    return files


def _includes_first(path: str) -> list[str]:
    text = read_with_includes(path)[path]
    return list(dict.fromkeys([*(other for inner in _INCLUDE.findall(text) for other in _includes_first(inner)), text]))


@functools.cache
def constants(path: str) -> Any:
    """The integer constants and enumerators that `csrc/<path>` sees outside any struct or function, as attributes.

    One is left out unless it is plain arithmetic on numbers and earlier constants.
    """
    found: dict[str, int] = {}
    for text in (re.sub("//.*", "", text) for text in _includes_first(path)):
        for names in _ENUM.findall(text):
            found |= {name: number for number, name in enumerate(re.findall(r"\w+", names))}
        for definitions in _CONSTANT.findall(text):
            for name, _, formula in (definition.partition(" = ") for definition in definitions.split(", ")):
                with contextlib.suppress(NameError, SyntaxError):
                    formula = re.sub(r"\b(0x[0-9a-f]+|\d+)u?l*\b", r"\1", formula).replace("/", "//")
                    found[name] = eval(formula, {"__builtins__": {}}, found)
    return SimpleNamespace(**found)


@dataclass(frozen=True)
class Source:
    """A file below `csrc`, the macros that specialise it, and the fields that its kernels' struct must have."""

    path: str
    macros: tuple[str, ...]
    fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, path: str, defines: dict[str, Define], fields: tuple[str, ...] = ()) -> "Source":
        return cls(path, tuple(f"-D{name}={_c_text(value)}" for name, value in sorted(defines.items())), fields)

    def flags(self) -> tuple[str, ...]:
        """The macros, and `CHECK_FIELDS` of `base.h`."""
        checks = [f"CHECK_FIELD(A,{path},{number})" for number, path in enumerate(self.fields)]
        return *self.macros, *([f"-DCHECK_FIELDS(A)={''.join(checks)}CHECK_COUNT(A,{len(checks)})"] if checks else [])

    def cache_name(self, options: list[str]) -> str:
        """A name that changes with the text, the macros and `options`, which include the target."""
        digest = hashlib.sha256(repr((read_with_includes(self.path), self.flags(), options)).encode())
        return f"{re.sub('[/.]', '_', self.path)}-{digest.hexdigest()[:32]}"


def _c_text(value: Define) -> str:
    if isinstance(value, torch.dtype):
        return _C_TYPES[value]
    if isinstance(value, int):
        return str(int(value))
    if not (value.isascii() and value.isidentifier()):
        raise ValueError(f"a kernel macro must be a number, a dtype or a C identifier, got {value!r}")
    return value
