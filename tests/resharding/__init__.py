"""Live resharding of FSDP2 and ZeRO-3, and what the tests of every source share."""
