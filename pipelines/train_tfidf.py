"""Weight features by TF-IDF, train on them, and write each test row's best labels.

With no files, it makes up a small problem.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from common import argument_parser, datasets
from torch import nn

import daskload
from daskload import steps
from daskload.torch import (
    Loader,
    RankingMetrics,
    SparseLinear,
    label_propensities,
    sparse_bce_with_logits,
)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--predictions", type=Path, help="a line of labels for each test row, in source order"
    )
    parser.add_argument("--top-k", type=int, default=5)
    parser.set_defaults(learning_rate=1e-2)
    args = parser.parse_args()
    with datasets(args) as (raw_train, raw_test), tempfile.TemporaryDirectory() as folder:
        train = daskload.transform(raw_train, f"{folder}/train", [steps.Tfidf()])
        test = daskload.transform(raw_test, f"{folder}/test", train.steps)  # with train's idf
        counts = daskload.stats(train).label_counts
        assert counts is not None

        torch.manual_seed(args.seed)
        layers = SparseLinear(train.n_features, args.hidden), nn.ReLU(), nn.Dropout(0.5)
        model = nn.Sequential(*layers, nn.Linear(args.hidden, len(counts))).to(args.device)
        optimizer = torch.optim.Adam(model.parameters(), args.learning_rate)
        loader = Loader(train, args.batch_size, seed=args.seed, device=args.device)
        for _ in range(args.epochs):
            for batch in loader:
                optimizer.zero_grad()
                sparse_bce_with_logits(model(batch), batch).backward()
                optimizer.step()

        model.eval()
        metrics = RankingMetrics(propensities=label_propensities(counts, len(train)))
        source_rows, best = (
            test.row_ids,
            np.empty((len(test), min(args.top_k, len(counts))), np.int32),
        )
        with torch.no_grad():
            for batch in Loader(test, 1024, device=args.device):
                metrics.update(logits := model(batch), batch)
                places = np.searchsorted(source_rows, batch.row_ids.numpy())
                best[places] = logits.topk(best.shape[1]).indices.cpu().numpy()
    print("\n".join(f"{name:<12} {100 * value:.1f}" for name, value in metrics.compute().items()))
    if args.predictions:
        np.savetxt(args.predictions, best, "%d", delimiter=",")


if __name__ == "__main__":
    main()
