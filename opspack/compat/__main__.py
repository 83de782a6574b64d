"""`python -m opspack.compat`: runs an unchanged FBGEMM or TorchRec program on opspack."""

import os
import runpy
import sys

from opspack.compat.installation import SHIM, install

USAGE = """usage: python -m opspack.compat script.py [arguments]
       python -m opspack.compat -m module [arguments]
       torchrun [options] -m opspack.compat script.py [arguments]

Runs a program with opspack in place of FBGEMM, also in the Python processes that it starts."""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(USAGE)
        return
    as_module = arguments[:1] == ["-m"]
    arguments = arguments[as_module:]
    if not arguments or arguments[0].startswith("-"):
        sys.exit(USAGE)
    if not as_module:
        if not os.path.exists(arguments[0]):
            sys.exit(f"there is no script {arguments[0]!r}; give its path, or name a module after -m")
        sys.path.insert(0, os.path.dirname(os.path.realpath(arguments[0])))  # As `python script.py` would.
    install()
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [SHIM, os.environ.get("PYTHONPATH")]))
    sys.argv = arguments
    if as_module:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    main()
