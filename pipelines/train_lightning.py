"""Train under Lightning, whose checkpoints hold the loader's position. Needs `lightning`.

Run it again with the same --data, and it goes on from its last checkpoint, even within an epoch.
"""

from typing import Any

import lightning
import torch
from common import (
    LEARNING_RATE,
    argument_parser,
    datasets,
    make_model,
    precision,
    seed_step,
    set_learning_rate,
    summed_loss,
    upgrade,
)
from lightning.pytorch.callbacks import ModelCheckpoint

from daskload.torch import LazyAdam, Loader, SparseBatch


class Classifier(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, learning_rate: float | None, seed: int = 0) -> None:
        super().__init__()
        self.model = model
        self.learning_rate = learning_rate
        self.seed = seed

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        upgrade(checkpoint["state_dict"], checkpoint["optimizer_states"][0], prefix="model.")

    def on_train_start(self) -> None:
        set_learning_rate(self.trainer.optimizers[0], self.learning_rate)

    def training_step(self, batch: SparseBatch) -> torch.Tensor:
        seed_step(self.seed, self.global_step, self.global_rank)
        loss = summed_loss(self.model, batch) / max(len(batch), 1)
        self.log("loss", loss, batch_size=len(batch), prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return LazyAdam(self.parameters(), LEARNING_RATE)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--checkpoint-every", type=int, default=100, metavar="STEPS")
    parser.set_defaults(learning_rate=None)
    args = parser.parse_args()
    if args.data is None:
        parser.error("--data is needed: a folder for the datasets and checkpoints")
    with datasets(args) as (train, test):
        torch.manual_seed(args.seed)
        model = make_model(train, args.hidden)
        module = Classifier(model, args.learning_rate, args.seed)
        saving = ModelCheckpoint(
            args.data,
            "lightning",
            every_n_train_steps=args.checkpoint_every,
            enable_version_counter=False,
        )
        trainer = lightning.Trainer(
            accelerator=args.device, max_epochs=args.epochs, callbacks=[saving], logger=False
        )
        checkpoint = args.data / "lightning.ckpt"
        # Lightning moves each batch to its device; the loader finds the ranks by itself.
        loader = Loader(train, args.batch_size, seed=args.seed)
        trainer.fit(module, loader, ckpt_path=checkpoint if checkpoint.exists() else None)
        trainer.save_checkpoint(checkpoint)  # the last steps, since the callback last saved
        if trainer.is_global_zero:
            print(precision(module.model.cpu(), test, "cpu"))


if __name__ == "__main__":
    main()
