"""Conversion and loading against their peers, and the targets. Writes its figures to build/."""

import json

from benchmarks import conversion, growth, harness, loading, targets, training
from benchmarks.workloads import WORKLOADS, Files

with harness.arguments(__doc__) as args:
    if args.only or "W1" not in args.workloads or not args.rounds:
        raise SystemExit("For a part of the run, use benchmarks.conversion or benchmarks.loading.")
    files = Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
    figures = {
        "conversion": conversion.measure(args),
        "growth": growth.measure(args),
        "loading": loading.measure(args),
        "wait_share": training.train(files, args.device).wait_share,
        "first_batch": [
            harness.run("loaders", "first_batch", files.dataset()) for _ in range(args.rounds)
        ],
    }
    (saved := harness.ROOT / "build/performance.json").parent.mkdir(exist_ok=True)
    saved.write_text(json.dumps(figures))
    targets.print_table(figures)
    chart = saved.with_suffix(".svg")
    harness.run("chart", "draw", saved, chart, python=harness.python_of("peers", args))
    print(f"\nThe chart is {chart}")
