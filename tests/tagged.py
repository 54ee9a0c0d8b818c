"""Made-up documents, whose tags can be told from their words."""

import numpy as np
import pandas as pd

import daskload

TEXT = {"columns": {"words": "title"}, "label_columns": {"indices": "tags", "separator": "|"}}


def documents(n_rows, n_tags, seed, letter="w"):
    """Each has up to two tags, two of each one's three words, and three other words."""
    rng = np.random.default_rng(seed)
    rows = []
    for _ in range(n_rows):
        tags = sorted({*rng.integers(n_tags, size=2).tolist()})
        words = [f"{letter}{tag}x{n}" for tag in tags for n in rng.permutation(3)[:2]]
        words += [f"{letter}{n}" for n in rng.integers(50, size=3)]
        rows.append(("|".join(f"tag {tag}" for tag in tags), " ".join(words)))
    return pd.DataFrame(rows, columns=["tags", "title"])


def written(table, path):
    table.to_csv(path, sep="\t", index=False)
    return path


def converted(table, folder, name="train", **keywords):
    return daskload.convert(
        written(table, folder / f"{name}.tsv"), folder / name, **TEXT | keywords
    )
