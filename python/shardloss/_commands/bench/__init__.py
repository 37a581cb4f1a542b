"""The benchmark: its suites, its contenders, and its tables and plots."""
