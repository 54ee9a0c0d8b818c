"""A multi-label model with all that it needs to be served: its encoder and thresholds."""

import json
import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

import daskload
from daskload import steps
from daskload.torch import SparseBatch, SparseLinear


class Tagger(nn.Module):
    """It scores the labels that the encoder's steps keep. `source_labels` has their earlier ids."""

    thresholds: Tensor
    source_labels: Tensor

    def __init__(self, encoder: daskload.Encoder, hidden: int) -> None:
        super().__init__()
        assert encoder.n_labels is not None
        self.encoder = encoder
        self.fitted = encoder.steps  # for `steps.apply`, on rows that are a matrix already
        self.output = nn.Linear(hidden, encoder.n_labels)
        self.hidden = nn.Sequential(
            SparseLinear(encoder.n_features, hidden, sparse=True), nn.ReLU(), nn.Dropout(0.5)
        )
        self.register_buffer("source_labels", torch.arange(encoder.n_labels))
        self.register_buffer("thresholds", torch.full((encoder.n_labels,), 0.5))

    def forward(self, batch: SparseBatch) -> Tensor:
        logits: Tensor = self.output(self.hidden(batch))
        return logits

    def save(self, path: Path) -> None:
        """Arrays and bytes in an .npz: unlike torch.save's pickle, loading it can run no code."""
        arrays: dict[str, Any] = {name: t.cpu().numpy() for name, t in self.state_dict().items()}
        with tempfile.TemporaryDirectory() as folder:
            self.encoder.save(f"{folder}/encoder")
            arrays["encoder"] = np.fromfile(f"{folder}/encoder", np.uint8)
        temporary = path.with_suffix(".tmp")
        with temporary.open("wb") as file:
            np.savez(file, **arrays)
        temporary.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as file:
            saved = dict(file)
        with tempfile.TemporaryDirectory() as folder:
            if "encoder" in saved:
                saved["encoder"].tofile(f"{folder}/encoder")
                encoder = daskload.Encoder.load(f"{folder}/encoder")
            else:
                encoder = _upgrade(saved, folder)
        model = cls(encoder, hidden=saved["output.weight"].shape[1])
        model.load_state_dict({name: torch.tensor(saved[name]) for name in model.state_dict()})
        return model.eval()


def _upgrade(saved: dict[str, Any], folder: str) -> daskload.Encoder:
    """An earlier model has only sizes and names. One row with its labels gives it an encoder."""
    settings = json.loads(saved["settings"].item())
    n_features, _, known, n_labels, label_names, feature_names = settings
    saved |= {"source_labels": saved["known_labels"], "thresholds": saved["thresholds"][known]}
    row = daskload.convert(
        scipy.sparse.csr_array((1, n_features)),
        folder,
        labels=np.isin(np.arange(n_labels), known)[None],
        feature_names=feature_names,
        label_names=label_names,
    )
    fitted = steps.fit(row, [*steps.loads(saved["steps"].item()), steps.DropRareLabels(1)])
    return daskload.Encoder(row, fitted)
