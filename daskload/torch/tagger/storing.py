"""Says what a model's file holds. docs/format.md describes it."""

from __future__ import annotations

import io
from typing import Any, NamedTuple

import numpy as np

import daskload
from daskload.core.arrays import Array
from daskload.storage.location import Location
from daskload.torch.nn.layers import prior_logits
from daskload.torch.tagger import archive
from daskload.torch.tagger.blend import Blend
from daskload.torch.tagger.scorer import Proposer, Scorer, Weights
from daskload.torch.tagger.shortlist import Shortlist

_RESTORE = "Name a file that `daskload train` or Tagger.save wrote; or restore it from a copy."
_SHORTLIST = "offsets", "labels", "weights", "common"
_WEIGHTS = "hidden", "hidden_bias", "output", "output_bias"


class Origin(NamedTuple):
    """What a model remembers of its training data."""

    n_rows: int
    label_counts: Array
    n_own_steps: int  # the encoder's last ones, which that data had not been through


def write_model(file: Location, encoder: daskload.Encoder, scorer: Scorer, origin: Origin) -> None:
    proposer, encoded = scorer.proposer, io.BytesIO()
    encoder.save(encoded)
    arrays = {
        "encoder": np.frombuffer(encoded.getvalue(), np.uint8),
        "label_counts": origin.label_counts,
        "thresholds": scorer.thresholds,
        **{f"shortlist.{name}": getattr(proposer.shortlist, name) for name in _SHORTLIST},
        **{f"weights.{name}": getattr(proposer.weights, name) for name in _WEIGHTS},
        **{f"blend.{name}": array for name, array in scorer.blend._asdict().items()},
    }
    facts = {
        "n_rows": origin.n_rows,
        "n_own_steps": origin.n_own_steps,
        "has_activation": proposer.weights.has_activation,
        "scores_all_labels": proposer.scores_all_labels,
        "is_exclusive": scorer.is_exclusive,
    }
    archive.write(file, "tagger", facts, arrays)


def read_model(file: Location) -> tuple[daskload.Encoder, Scorer, Origin]:
    with archive.reading(file, "tagger", _RESTORE) as (facts, arrays):

        def part(owner: str, names: tuple[str, ...]) -> dict[str, Any]:
            return {name: arrays[f"{owner}.{name}"] for name in names}

        encoder = daskload.Encoder.load(io.BytesIO(arrays["encoder"].tobytes()))
        origin = Origin(facts["n_rows"], arrays["label_counts"], facts["n_own_steps"])
        proposer = Proposer(
            Shortlist(**part("shortlist", _SHORTLIST), n_labels=len(origin.label_counts)),
            Weights(**part("weights", _WEIGHTS), has_activation=facts["has_activation"]),
            prior_logits(origin.label_counts, origin.n_rows).numpy(),
            facts["scores_all_labels"],
        )
        blend = Blend(**part("blend", Blend._fields))
        scorer = Scorer(proposer, blend, arrays["thresholds"], facts["is_exclusive"])
    return encoder, scorer, origin
