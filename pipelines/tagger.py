"""A multi-label model with all that it needs to be served: its steps, labels and thresholds."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from daskload import steps
from daskload.torch import SparseBatch, SparseLinear


class Tagger(nn.Module):
    """It learns `known_labels`, among the source's `n_labels`. Its steps must keep the width."""

    thresholds: Tensor
    known_labels: Tensor

    def __init__(
        self,
        fitted: Sequence[steps.Step],
        n_features: int,
        hidden: int,
        known_labels: list[int],
        n_labels: int,
        label_names: list[str] | None,
        feature_names: list[str] | None,
    ) -> None:
        super().__init__()
        self.fitted, self.n_features = fitted, n_features
        self.n_labels, self.label_names = n_labels, label_names
        self.feature_names = feature_names
        self.output = nn.Linear(hidden, len(known_labels))
        self.hidden = nn.Sequential(
            SparseLinear(n_features, hidden, sparse=True), nn.ReLU(), nn.Dropout(0.5)
        )
        self.register_buffer("known_labels", torch.tensor(known_labels))
        self.register_buffer("thresholds", torch.full((n_labels,), 0.5))

    def known_logits(self, batch: SparseBatch) -> Tensor:
        logits: Tensor = self.output(self.hidden(batch))
        return logits

    def forward(self, batch: SparseBatch) -> Tensor:
        """A logit for each of the source's labels. One that was too rare to learn gets -inf."""
        known = self.known_logits(batch)
        every = known.new_full((len(batch), self.n_labels), -torch.inf)
        return every.index_copy(1, self.known_labels, known)

    def save(self, path: Path) -> None:
        """Arrays and JSON in an .npz: unlike torch.save's pickle, loading it can run no code."""
        sizes = self.n_features, self.output.in_features, self.known_labels.tolist(), self.n_labels
        arrays: dict[str, Any] = {name: t.cpu().numpy() for name, t in self.state_dict().items()}
        settings = json.dumps([*sizes, self.label_names, self.feature_names])
        with (temporary := path.with_suffix(".tmp")).open("wb") as file:
            np.savez(file, steps=steps.dumps(self.fitted).encode(), settings=settings, **arrays)
        temporary.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as saved:
            model = cls(steps.loads(saved["steps"].item()), *json.loads(saved["settings"].item()))
            model.load_state_dict({name: torch.tensor(saved[name]) for name in model.state_dict()})
        return model.eval()
