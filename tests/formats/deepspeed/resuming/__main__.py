"""Starts ranks on request, importing each library only once.

Each line of input is JSON: a `module.function` of this package, the world size, the folder to work in, and the
arguments. Each is answered with one line of JSON: null, or what went wrong.
"""

import gc
import importlib
import json
import os
import sys
import traceback

from tests.corpus.generator.forks import run_ranks


def main():
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # the libraries log to stdout
        importlib.import_module("tests.corpus.generator.cpu")  # before torch and transformers
        for job, world, folder, arguments in map(json.loads, sys.stdin):
            problem, (module, function) = None, job.split(".")
            try:
                target = getattr(importlib.import_module(f".{module}", __package__), function)
                gc.freeze()  # DeepSpeed collects often, and in a fork that would copy every page
                run_ranks(target, world, *arguments, cwd=folder)
            except Exception:
                problem = traceback.format_exc()
            print(json.dumps(problem), file=answers, flush=True)


if __name__ == "__main__":
    main()
