"""Convert sparse features and labels, and train a multi-label MLP straight from sparse batches.

With no files, it makes up a small problem.
"""

import time

import torch
from common import argument_parser, datasets, make_model, precision, summed_loss

from daskload.torch import LazyAdam, Loader


def main() -> None:
    args = argument_parser(__doc__).parse_args()
    with datasets(args) as (train, test):
        print(f"train: {train}\ntest:  {test}\ndevice: {args.device}")
        torch.manual_seed(args.seed)
        model = make_model(train, args.hidden).to(args.device)
        optimizer = LazyAdam(model.parameters(), args.learning_rate)
        loader = Loader(train, args.batch_size, seed=args.seed, device=args.device)
        for epoch in range(args.epochs):
            started, total = time.perf_counter(), torch.zeros((), device=args.device)
            for batch in loader:
                loss = summed_loss(model, batch)
                optimizer.zero_grad()
                (loss / args.batch_size).backward()
                optimizer.step()
                total += loss.detach()
            mean_loss = total.item() / len(train)
            rate = len(train) / (time.perf_counter() - started)
            print(f"epoch {epoch + 1:>2}  loss {mean_loss:7.3f}  {rate:,.0f} rows/s")
        print(f"loader: {loader.stats}")
        print(precision(model, test, args.device))


if __name__ == "__main__":
    main()
