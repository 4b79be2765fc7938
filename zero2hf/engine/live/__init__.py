"""Makes lazy tensors from the memory of a running job, with operations on its own device. It imports torch."""
