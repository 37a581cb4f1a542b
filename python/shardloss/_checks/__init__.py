"""What the ranks must agree on, the faults that can be found, and how each reaches every rank."""
