"""Object stores, through fsspec's drivers."""
