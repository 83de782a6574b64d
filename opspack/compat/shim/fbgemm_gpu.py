"""Stands in for FBGEMM in the child processes of a program that installed `opspack.compat`, which inherit its path."""

import sys

from opspack.compat import install

del sys.modules[__name__]
install()  # The import statement returns whatever then has this name.
