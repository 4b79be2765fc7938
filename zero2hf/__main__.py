import sys

from zero2hf.cli import run_program

sys.exit(run_program())
