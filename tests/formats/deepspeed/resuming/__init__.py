"""Real DeepSpeed saves a run, resumes it from `reshard`'s output, and says what its engines hold."""
