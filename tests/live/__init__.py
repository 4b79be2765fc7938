"""Tests on checkpoints that the real training libraries write while the tests run."""
