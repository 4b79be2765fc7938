"""Run Python under a limit that the kernel enforces.

usage: limited.py RESOURCE VALUE ARGUMENTS...     RESOURCE is a name such as NOFILE or DATA
"""

import os
import resource
import sys

if __name__ == "__main__":
    name, value, *arguments = sys.argv[1:]
    resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (int(value), int(value)))
    os.execv(sys.executable, [sys.executable, *arguments])
