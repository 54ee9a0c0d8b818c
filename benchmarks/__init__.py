"""Side-by-side timings. Run each as `python -m benchmarks.NAME`; docs/performance.md has results."""
