"""Mutates small text files, and compares daskload with plain readers written in Python.

A file must be read as the plain reader reads it, or be refused with an InputError where that
refuses too. `make fuzz` runs this, `fuzz_layouts.py` and `fuzz_gather.py` for two minutes; the
tests run a few hundred cases.
"""

import argparse
import faulthandler
import itertools
import math
import random
import re
import tempfile
import time
from collections import Counter
from decimal import Decimal
from pathlib import Path

from fuzz_gather import check_gather
from fuzz_layouts import check_lists, check_table

import daskload

NUMBER = re.compile(rb"[+-]?((\d+\.?\d*|\.\d+)([ed][+-]?\d+)?|inf|infinity|nan)", re.IGNORECASE)
SPLICES = [
    b"",
    *(bytes([byte]) for byte in b" \t\n\r0159.,:+-eEdD%#\0\xff"),
    b"\r\n",
    b"inf",
    b"9" * 20,
    b"0" * 70,
]
BANNER = b"%%MatrixMarket matrix coordinate real general\n40 40 0\n"


def number(token):
    if not NUMBER.fullmatch(token):
        raise ValueError(token)
    value = float(token.lower().replace(b"d", b"e"))
    if math.isinf(value) and b"n" not in token.lower():
        raise ValueError(token)
    return value


def index(token, first):
    value = number(token)
    if not first <= value < first + 40:
        raise ValueError(token)
    if value == 0 and not re.match(rb"[+-]?[0.]*([eEdD]|$)", token):
        raise ValueError(token)
    if value and Decimal(token.lower().replace(b"d", b"e").decode()) != int(value):
        raise ValueError(token)
    return int(value) - first


def fields(text):
    return [field for field in re.split(rb"[ \t]+", text) if field]


def uncommented(line, mark):
    return line.partition(mark)[0] if mark in line else line.rstrip(b" \t\r")


def read_mtx(body):
    entries = [fields(uncommented(line, b"%")) for line in body.split(b"\n")]
    return [(index(r, 1), index(c, 1), number(v)) for r, c, v in filter(None, entries)], []


def read_svmlight(body):
    features, labels, rows = [], [], itertools.count()
    for line in body.split(b"\n"):
        if b"\r" in line.rstrip(b" \t\r"):
            raise ValueError(line)
        tokens = fields(re.sub(rb"[ \t]*,[ \t]*", b", ", uncommented(line, b"#")))
        if not tokens and not re.fullmatch(rb" (\r[ \t\r]*)?", line):
            continue
        row, has_more = next(rows), True
        while has_more and tokens and b":" not in tokens[0]:
            has_more = tokens[0].endswith(b",")
            labels.append((row, tokens.pop(0).removesuffix(b",")))
        features += [(row, index(i, 1), number(v)) for i, v in (t.split(b":") for t in tokens)]
    if next(rows) == 0:
        raise ValueError("no rows")
    targets = [token for _, token in labels]
    if all(abs(number(t)) == 1 for t in targets) and any(t[:1] in b"+-" for t in targets):
        return features, [(row, index(t, 1), 1) for row, t in labels if number(t) == 1]
    return features, {(row, index(token, 0), 1) for row, token in labels}


def read_csv(body):
    lines = [line.rstrip(b"\r") for line in body.split(b"\n") if line.strip(b" \t\r")]
    lines = [line for line in lines if not re.match(rb"#([ #]|[^,]*$)", line)]
    while lines and not lines[-1].strip(b" \t,"):
        lines.pop()
    rows = [[number(f.strip(b" \t")) for f in line.split(b",")] for line in lines]
    if any(len(row) != 3 for row in rows) or re.search(rb"\r[^\r\n]", body):
        raise ValueError("fields")
    return [(r, c, v) for r, row in enumerate(rows) for c, v in enumerate(row) if v], []


def value(rng):
    return rng.choice(["%r", "%.3f", "%.20e", "%g", "%d"]) % (
        rng.gauss() * 10 ** rng.randint(-5, 18)
    )


FORMATS = {
    "mtx": (BANNER, lambda r: f"{r.randint(1, 40)} {r.randint(1, 40)} {value(r)}", read_mtx),
    "svm": (
        b"",
        lambda r: f"{r.randint(0, 9)},2 {r.randint(1, 40)}:{value(r)} 3:{value(r)}",
        read_svmlight,
    ),
    "csv": (b"a,b,c\n", lambda r: ",".join(value(r) for _ in range(3)), read_csv),
}
KEYWORDS = {"mtx": {"check_counts": False}, "svm": {"n_features": 40, "n_labels": 40}, "csv": {}}


def cells(entries):
    summed = {}
    for row, column, amount in entries:
        summed[row, column] = summed.get((row, column), 0.0) + amount
    return {place: repr(float(total) + 0.0) for place, total in summed.items()}


def check(seed, folder):
    """Returns "read" or "refused", or raises."""
    rng = random.Random(seed)
    suffix = rng.choice(list(FORMATS))
    header, make_line, read = FORMATS[suffix]
    lines = "".join(f"{make_line(rng)}\n" for _ in range(rng.randint(1, 9)))
    body = bytearray(lines.encode())
    for _ in range(rng.randint(1, 3)):
        place = rng.randint(0, len(body))
        body[place : place + rng.choice([0, 0, 1, 3])] = rng.choice(SPLICES)
    if suffix == "mtx" and seed % 2:  # so that the lines meet the layouts of their originals
        body = lines.encode() + body + b"\n" * 64
    try:
        features, labels = read(bytes(body))
        expected = [cells(features), cells(set(labels))]
    except (ValueError, ArithmeticError):
        expected = None
    path = folder / f"input.{suffix}"
    path.write_bytes(header + body)
    keywords = KEYWORDS[suffix] | {"range_bytes": rng.choice([29, 999]), "scheduler": "synchronous"}
    try:
        dataset = daskload.convert(
            path, folder / "out", dtype="float64", overwrite=True, **keywords
        )
        matrices = [None if matrix is None else matrix.tocoo() for matrix in dataset.to_scipy()]
        found = [
            {} if m is None else cells(zip(m.row, m.col, m.data, strict=True)) for m in matrices
        ]
    except daskload.InputError:
        found = None
    assert found == expected, f"seed {seed}, {suffix}: {bytes(body)!r}\n{found}\n{expected}"
    return "refused" if found is None else "read"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--first-seed", type=int, default=1000)
    args = parser.parse_args()
    outcomes, deadline = Counter(), time.monotonic() + args.seconds
    with tempfile.TemporaryDirectory() as folder:
        for seed in itertools.takewhile(
            lambda _: time.monotonic() < deadline, itertools.count(args.first_seed)
        ):
            faulthandler.dump_traceback_later(60, exit=True)  # a hang
            for each in (check, check_table, check_lists, check_gather):
                try:
                    outcomes[each(seed, Path(folder))] += 1
                except Exception as error:
                    error.add_note(f"in {each.__name__}, with seed {seed}")
                    raise
    print(f"No crash, hang or misread in {outcomes.total():,} files: {dict(outcomes)}")


if __name__ == "__main__":
    main()
