"""What zero2hf races against. Each module is a program, and imports no more than its job needs."""
