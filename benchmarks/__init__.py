"""Scripts that reproduce the figures in docs/benchmarks.md."""
