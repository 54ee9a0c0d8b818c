"""How long a real training loop on W1 waits for data, and what delivery to a device costs."""

import sys
import time

import torch

import daskload
from benchmarks import harness
from benchmarks.workloads import WORKLOADS, Files
from daskload.stream.stats import LoaderStats
from daskload.torch import Loader

_MOST_SECONDS = 15


def epoch_rate(loader: Loader, device: str, move: bool) -> float:
    started = time.perf_counter()
    n_rows = sum((batch.to(device) if move else batch).features.shape[0] for batch in loader)
    torch.zeros(1, device=device).item()  # waits for the device
    return n_rows / (time.perf_counter() - started)


def train(files: Files, device: str) -> LoaderStats:
    """The pipeline's MLP, for a while."""
    sys.path.insert(0, str(harness.ROOT / "pipelines"))
    pipeline, dataset = __import__("common"), daskload.open_dataset(files.dataset())
    harness.warm(list(files.dataset().iterdir()))
    model = pipeline.make_model(dataset, 256).to(device)
    optimizer, loader = torch.optim.Adam(model.parameters()), Loader(dataset, 1024, device=device)
    next(iter(Loader(dataset, 1024, device=device)))  # loads the kernels
    while loader.stats.seconds < _MOST_SECONDS:
        for step, batch in enumerate(loader):
            optimizer.zero_grad()
            pipeline.summed_loss(model, batch).backward()
            optimizer.step()
            if step % 8 == 0 and loader.stats.seconds > _MOST_SECONDS:
                break
    print(f"\nTraining on {device}: {loader.stats}")
    return loader.stats


def main() -> None:
    with harness.arguments(__doc__) as args:
        device, files = args.device, Files(WORKLOADS["W1"].scaled(args.scale), args.folder)
        ways = {
            "on the CPU": ("cpu", False),
            "Loader(device=)": (device, False),
            "batch.to()": ("cpu", True),
        }
        for name, (target, move) in ways.items() if device != "cpu" else ():
            loader = Loader(files.dataset(), 1024, device=target)
            rates = sorted(epoch_rate(loader, device, move) for _ in range(args.rounds))
            print(f"Delivery, {name}: {rates[len(rates) // 2]:,.0f} rows/s")
        train(files, device)


if __name__ == "__main__":
    main()
