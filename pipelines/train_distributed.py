"""Train on several ranks, with checkpoints that resume on any number of them.

    torchrun --standalone --nproc-per-node 3 pipelines/train_distributed.py --data run

Run it again, with any ranks and batch size, and it goes on from its last checkpoint. With the same
ones, it ends with the weights of an unbroken run.
"""

import json
import os
from typing import Any

import torch
import torch.distributed as dist
from common import (
    LEARNING_RATE,
    argument_parser,
    datasets,
    make_model,
    precision,
    restore,
    save,
    seed_step,
    set_learning_rate,
    summed_loss,
    write_demo,
)
from torch.nn.parallel import DistributedDataParallel

from daskload.torch import LazyAdam, Loader


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.add_argument("--log-rows", action="store_true", help="record each step's rows in --data")
    parser.set_defaults(learning_rate=None)
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is needed: a folder that all ranks share")
    device = torch.device(args.device)
    if device.type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()
    if rank == 0 and not (args.train or args.dataset):
        write_demo(args.data)
    dist.barrier()

    # Every rank calls convert: one does the work, and the rest find it done.
    with datasets(args) as (train, test):
        torch.manual_seed(args.seed + rank)
        model = make_model(train, args.hidden).to(device)
        optimizer = LazyAdam(model.parameters(), LEARNING_RATE)
        loader = Loader(train, args.batch_size, seed=args.seed, device=device)
        stateful: dict[str, Any] = {"model": model, "optimizer": optimizer, "loader": loader}
        checkpoint = args.data / "checkpoint.npz"
        step = restore(checkpoint, stateful) if checkpoint.exists() else 0
        set_learning_rate(optimizer, args.learning_rate)
        parallel = DistributedDataParallel(model)

        for epoch in range(loader.epoch, args.epochs):
            for batch in loader:
                seed_step(args.seed, step, rank)
                optimizer.zero_grad()
                (summed_loss(parallel, batch) / args.batch_size).backward()
                optimizer.step()
                step += 1
                if args.log_rows:
                    with (args.data / f"rows-{rank}.jsonl").open("a") as log:
                        line = {"step": step, "epoch": epoch, "rows": batch.row_ids.tolist()}
                        print(json.dumps(line), file=log)
                if step % args.checkpoint_every == 0 or loader.epoch > epoch:
                    dist.barrier()  # every rank has finished this step
                    if rank == 0:  # the loader's state is the same on all of them
                        save(checkpoint, stateful, step)
            if rank == 0:
                print(f"epoch {epoch + 1}: {loader.stats}")
        if rank == 0:
            print(precision(model, test, device))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
