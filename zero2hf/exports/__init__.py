"""Which files an output consists of, and what happens to those already there."""
