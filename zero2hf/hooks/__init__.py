"""Convert checkpoints while training goes on. docs/automation.md has the recipes."""

import lazy_loader

# The names are those in __init__.pyi. A callback takes seconds to import, and Lightning may be absent.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
