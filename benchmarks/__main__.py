"""Runs the benchmarks of docs/performance.md in turn, and writes figures and charts to build/."""

import json

from benchmarks import conversion, cores, harness, latency, loading, random_rows, scale, training

_BENCHMARKS = loading, random_rows, conversion, training, latency, cores, scale

with harness.arguments(__doc__) as args:
    if not {"W1", "cells"} <= set(args.workloads) or not args.rounds:
        raise SystemExit("For a part of the run, name one benchmark, such as benchmarks.loading.")
    saved = harness.ROOT / "build/performance.json"
    saved.parent.mkdir(exist_ok=True)
    figures = {}
    for benchmark in _BENCHMARKS:
        name = benchmark.__name__.removeprefix("benchmarks.")
        if not args.parts or name in args.parts:
            figures[name] = benchmark.measure(args)
            saved.write_text(json.dumps(figures))
    if {"loading", "conversion"} <= set(figures):
        harness.run("chart", "draw", saved, python=harness.python_of("peers", args))
        print(f"\nThe charts are in {saved.parent}")
