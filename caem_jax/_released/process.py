"""The command line no longer restarts itself: the launchers ask for huge pages before Python starts."""

import os
import sys


def restart_with_huge_pages() -> None:
    tunables, name = os.environ.get("GLIBC_TUNABLES", ""), "glibc.malloc.hugetlb"
    if sys.platform == "linux" and name not in tunables and "jax" not in sys.modules and not sys.gettrace():
        environment = os.environ | {"GLIBC_TUNABLES": f"{tunables}:{name}=1".lstrip(":")}
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)
