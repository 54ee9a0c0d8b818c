"""Both losses against torch's, on soft targets, weights and half precision."""

import numpy as np
import pytest
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from daskload.torch import MixUp, SampledOutput, SparseBatch, sparse_bce_with_logits


def with_gradient(loss, of):
    return loss, torch.autograd.grad(loss.sum(), of, retain_graph=True)


def blended(batch):
    torch.manual_seed(0)
    return MixUp(2.0)(batch)


def as_rates(batch):
    batch.label_values.copy_(torch.linspace(0, 1, len(batch.label_values)))
    return batch


@pytest.mark.parametrize("soften", [blended, as_rates])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_soft_targets_give_torchs_loss(batch, soften, dtype, reduction):
    batch = soften(batch)
    targets = batch.labels.to_dense()
    assert torch.equal(batch.dense_labels(), targets)
    logits = (4 * torch.randn(50, 12, dtype=dtype, device=batch.device)).requires_grad_()
    for factors in None, torch.arange(12, dtype=dtype, device=batch.device):
        keywords = {"pos_weight": factors, "reduction": reduction}
        ours = sparse_bce_with_logits(logits, batch, **keywords)
        theirs = binary_cross_entropy_with_logits(logits, targets.to(dtype), **keywords)
        assert_close(with_gradient(ours, logits), with_gradient(theirs, logits))


@pytest.mark.parametrize("soften", [blended, as_rates])
def test_a_sampled_output_takes_soft_targets(batch, soften):
    batch = soften(batch)
    assert len(batch.label_indices.unique()) == 12  # so nothing is left to the sample
    layer = SampledOutput(3, 12, pos_weight=2).to(batch.device)
    hidden = torch.randn(50, 3, device=batch.device)
    theirs = binary_cross_entropy_with_logits(
        layer(hidden), batch.labels.to_dense(), pos_weight=layer.pos_weight, reduction="sum"
    )
    ours = layer(hidden, batch, reduction="sum")
    assert_close(with_gradient(ours, layer.weight), with_gradient(theirs, layer.weight))


@pytest.mark.parametrize("value", [2.5, -1.5, np.nan])
@pytest.mark.parametrize("loss", [sparse_bce_with_logits, SampledOutput(3, 3)], ids=type)
def test_values_that_are_no_targets_are_refused(loss, value):
    labels, inputs = torch.tensor([[0.05, value, 1], [1, 1, 1]]), torch.ones(2, 3)
    batch = SparseBatch.from_scipy(inputs, labels)
    with pytest.raises(ValueError, match=r"from 0 to 1.*label_values\.gt_\(0\).*labels > 0"):
        loss(inputs, batch)
    batch.label_values.gt_(0)
    assert_close(loss(inputs, batch), loss(inputs, labels > 0))
    assert batch.dense_labels()[0].tolist() == [1, value > 0, 1]


@pytest.mark.parametrize("n_labels", [10, 500_000])
def test_a_sampled_loss_is_the_sum_over_labels_and_the_mean_over_rows(n_labels):
    layer, hidden = SampledOutput(2, n_labels), torch.ones(4, 2)
    labels = torch.sparse_coo_tensor(
        [[0, 3], [1, 7]], [1.0, 1.0], (4, n_labels), check_invariants=True
    )
    torch.manual_seed(0)
    total = layer(hidden, labels, reduction="sum")
    torch.manual_seed(0)
    assert_close(layer(hidden, labels), total / 4)


def test_batchmean_is_the_sum_over_the_number_of_rows(batch):
    logits = torch.randn(50, 12, device=batch.device)
    total = binary_cross_entropy_with_logits(logits, batch.dense_labels(), reduction="sum")
    assert_close(sparse_bce_with_logits(logits, batch, reduction="batchmean"), total / 50)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("form", [lambda w: w[:, None], lambda w: w.double().cpu().numpy()])
def test_row_weights_as_a_column_or_an_array(batch, form, reduction):
    layer = SampledOutput(3, 12).to(batch.device)
    hidden, weights = torch.randn(50, 3, device=batch.device), torch.rand(50, device=batch.device)
    expected = binary_cross_entropy_with_logits(
        layer(hidden), batch.dense_labels(), weights[:, None], reduction=reduction
    )
    keywords = {"row_weights": form(weights), "reduction": reduction}
    assert_close(sparse_bce_with_logits(layer(hidden), batch, **keywords), expected)
    assert_close(layer(hidden, batch, **keywords), expected)


@pytest.mark.parametrize("shape", [(1,), (1, 50), (50, 12), (12,)], ids=str)
def test_other_row_weights_are_refused(batch, shape):
    logits = torch.zeros(50, 12, device=batch.device)
    with pytest.raises(ValueError, match=r"\(50,\) or \(50, 1\)"):
        sparse_bce_with_logits(logits, batch, row_weights=torch.ones(shape, device=batch.device))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("pos_weight", [1e4, 1e5])
def test_under_autocast_the_loss_is_computed_in_float32(batch, device, dtype, pos_weight):
    layer, hidden = SampledOutput(3, 12).to(device), torch.randn(50, 3, device=device)
    layer.bias.data.fill_(-9)
    with torch.autocast(device, dtype):
        logits = layer(hidden)
        assert logits.dtype == dtype
        factor = torch.tensor(pos_weight, device=device)
        theirs = binary_cross_entropy_with_logits(logits, batch.dense_labels(), pos_weight=factor)
        assert_close(sparse_bce_with_logits(logits, batch, pos_weight=pos_weight), theirs)
        assert_close(layer(hidden, batch, pos_weight=pos_weight, reduction="mean"), theirs)


class DenseArrays(TorchDispatchMode):
    """Collects the memory of every result that is as large as the logits."""

    def __init__(self, logits):
        super().__init__()
        self._logits, self.storages = logits.untyped_storage(), {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            is_new = storage.data_ptr() != self._logits.data_ptr()
            if is_new and storage.nbytes() >= self._logits.nbytes():
                self.storages[storage.data_ptr()] = storage
        return result


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_without_the_cpus_kernel_the_loss_makes_no_more_dense_arrays_than_torchs(device, dtype):
    batch = SparseBatch.from_scipy(np.eye(20), np.eye(20, 300)).to(device)
    logits = torch.randn(20, 300, dtype=dtype, device=device, requires_grad=True)
    factors, weights = torch.rand(300, device=device), torch.rand(20, device=device)
    with DenseArrays(logits) as ours:
        loss = sparse_bce_with_logits(logits, batch, pos_weight=factors, row_weights=weights)
        torch.autograd.grad(loss, logits)
    with DenseArrays(logits) as theirs:
        loss = binary_cross_entropy_with_logits(
            logits, batch.dense_labels(), weights[:, None], pos_weight=factors
        )
        torch.autograd.grad(loss, logits)
    assert 2 <= len(ours.storages) <= min(len(theirs.storages), 4)
