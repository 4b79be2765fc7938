import sys

from zero2hf.cli import main

sys.exit(main())
