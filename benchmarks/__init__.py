"""Side-by-side timings. Run each as `python -m benchmarks.NAME`; see docs/performance.md."""
