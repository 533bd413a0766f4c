"""Every feature beside its best peer, on inputs that nothing was tuned on. Run `python -m benchmarks wide --help`."""
