"""`LazyAdam` and the fused gradients, against torch's own optimizers and operations."""

import copy

import numpy as np
import pytest
import torch
from helpers import random_matrix
from torch import nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.testing import assert_close

from daskload.torch import LazyAdam, Loader, SparseBatch, SparseLinear, sparse_bce_with_logits
from daskload.torch.nn import eager
from daskload.torch.nn import eager as recycling


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """Small tensors take the paths of large ones: three threads, and memory that is reused."""
    monkeypatch.setattr(eager, "_LEAST_NUMBERS_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(recycling, "_LEAST_BYTES", 1)


def network(device, dtype=torch.float32):
    torch.manual_seed(0)
    layers = SparseLinear(60, 19, sparse=True), nn.Tanh(), nn.Linear(19, 12)
    return nn.Sequential(*layers).to(device, dtype)


def torchs(model, **settings):
    sparse, *dense = model.parameters()
    return [torch.optim.SparseAdam([sparse], **settings), torch.optim.Adam(dense, **settings)]


def train(model, optimizers, batches, *, accumulating=1):
    for step, batch in enumerate(batches, 1):
        sparse_bce_with_logits(model(batch), batch, reduction="sum").backward()
        for optimizer in optimizers if step % accumulating == 0 else ():
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("accumulating", [1, 3])
@pytest.mark.parametrize("on_kernels", [True, False])
def test_it_equals_sparse_adam_and_adam(
    dataset, device, monkeypatch, dtype, accumulating, on_kernels
):
    if not on_kernels:  # the path of a GPU
        monkeypatch.setattr("daskload.torch.nn.lazy_adam.suits_kernels", lambda _: False)
    ours, theirs = network(device, dtype), network(device, dtype)
    settings = {"lr": 0.01, "betas": (0.8, 0.95), "eps": 1e-3}
    batches = list(Loader(dataset, 5, device=device))[:30]
    train(ours, [LazyAdam(ours.parameters(), **settings)], batches, accumulating=accumulating)
    train(theirs, torchs(theirs, **settings), batches, accumulating=accumulating)
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("on_kernels", [True, False])
def test_repeated_rows_and_weight_decay(device, monkeypatch, on_kernels):
    if not on_kernels:
        monkeypatch.setattr("daskload.torch.nn.lazy_adam.suits_kernels", lambda _: False)
    torch.manual_seed(0)
    ours = nn.Embedding(9, 5, sparse=True, device=device)
    theirs, before = copy.deepcopy(ours), ours.weight.clone()
    lazy = LazyAdam(ours.parameters(), 0.1, weight_decay=0.3)
    usual = torch.optim.SparseAdam(theirs.parameters(), 0.1)
    for rows in [3, 1, 3, 3, 8], [], [1], [0, 8, 0]:
        rows = torch.tensor(rows, dtype=torch.int64, device=device)
        ours(rows).sin().sum().backward()
        (theirs(rows).sin().sum() + 0.15 * theirs(rows.unique()).square().sum()).backward()
        for optimizer in lazy, usual:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(ours.weight, theirs.weight)
    assert torch.equal(ours.weight[4:8], before[4:8])


def test_groups_schedulers_closures_and_frozen_parameters(batch):
    def run(make):
        model = network(batch.device)
        model[0].sparse, model[2].bias.requires_grad = False, False
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters()}]
        optimizer = make(groups, weight_decay=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], total_steps=9)

        def closure():
            optimizer.zero_grad()
            (loss := sparse_bce_with_logits(model(batch), batch)).backward()
            return loss

        return [(optimizer.step(closure), schedule.step()) for _ in range(8)], model.state_dict()

    assert_close(run(LazyAdam), run(torch.optim.Adam))


def test_a_saved_state_goes_on_exactly(dataset, device, tmp_path):
    batches = list(Loader(dataset, 100, device=device))
    optimizer = LazyAdam((model := network(device)).parameters(), 0.02)
    train(model, [optimizer], batches[:5])
    torch.save([model.state_dict(), optimizer.state_dict()], tmp_path / "saved")
    train(model, [optimizer], batches[5:])
    again = LazyAdam((resumed := network(device)).parameters())
    states = torch.load(tmp_path / "saved", weights_only=True, map_location=device)
    resumed.load_state_dict(states[0])
    again.load_state_dict(states[1])
    train(resumed, [again], batches[5:])
    exactly = {"rtol": 0, "atol": 0} if device == "cpu" else {}
    assert_close(resumed.state_dict(), model.state_dict(), **exactly)


def test_it_takes_over_from_torchs_optimizers(dataset):
    batches, optimizers = list(Loader(dataset, 100)), torchs(model := network("cpu"), lr=0.02)
    train(model, optimizers, batches[:5])
    sparse, *dense = (resumed := copy.deepcopy(model)).parameters()
    lazy = [LazyAdam([sparse]), LazyAdam(dense)]
    for ours, theirs in zip(lazy, optimizers, strict=True):
        ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(model, optimizers, batches[5:])
    train(resumed, lazy, batches[5:])
    assert_close(resumed.state_dict(), model.state_dict())


def test_the_parameters_have_torchs_keyword():
    weight = nn.Parameter(torch.ones(3, 2))
    for params in [weight], [{"params": [weight]}]:
        assert LazyAdam(params=params, lr=0.1).param_groups[0]["params"] == [weight]


@pytest.mark.parametrize("entries", [[0, 1], [0, 0, 1, 0, 1]], ids=str)
def test_gradients_accumulate_after_a_batch_without_entries(entries):
    layer = SparseLinear(3, 2, sparse=True)
    for value in entries:
        layer(SparseBatch.from_scipy(value * np.eye(3))).sum().backward()
    assert_close(layer.weight.grad.to_dense(), torch.full((3, 2), float(sum(entries))))
    LazyAdam(layer.parameters()).step()


def test_what_it_cannot_do_is_refused():
    weight = nn.Parameter(torch.ones(3, 2))
    for wrong in {"lr": -1}, {"eps": float("nan")}, {"betas": (0.9, 1)}, {"weight_decay": -1}:
        with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
            LazyAdam([weight], **wrong)
    with pytest.raises(ValueError, match="no amsgrad"):
        LazyAdam([weight]).load_state_dict(torch.optim.Adam([weight], amsgrad=True).state_dict())
    weight.grad = torch.ones(3, 2)
    (other := LazyAdam([weight])).step()
    with pytest.raises(ValueError, match=r"shape \(3, 2\), not \(2, 3\)"):
        LazyAdam([nn.Parameter(torch.ones(2, 3))]).load_state_dict(other.state_dict())


def test_autograd_notices_a_step_between_forward_and_backward():
    weight = nn.Parameter(torch.ones(3, 2))
    weight.grad, loss = torch.eye(3, 2).to_sparse(1), weight.square().sum()
    LazyAdam([weight]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_averages_of_zeros_end_at_zero_and_not_at_a_subnormal_number():
    optimizer = LazyAdam([weight := nn.Parameter(torch.ones(1, 20))], betas=(0.6, 0.6))
    for step in range(220):
        values = torch.full((1, 20), float(step == 0))
        weight.grad = torch.sparse_coo_tensor([[0]], values, check_invariants=True)
        optimizer.step()
    assert not optimizer.state[weight]["exp_avg"].any()
    assert not optimizer.state[weight]["exp_avg_sq"].any()


@pytest.mark.parametrize("scale", [0.01, 1, 5, 200])
@pytest.mark.parametrize("pos_weight", [None, 3.0, torch.arange(1.0, 71)])
def test_the_fused_loss_and_its_two_derivatives_equal_torchs(scale, pos_weight):
    labels = random_matrix(50, 70, per_row=5, seed=1)
    labels.data[:] = np.resize([1, 0, 0.3, 1], labels.nnz)
    batch = SparseBatch.from_scipy(labels, labels)
    torch.manual_seed(0)
    logits, weights = (scale * torch.randn(50, 70)).requires_grad_(), torch.rand(50)
    ours = sparse_bce_with_logits(logits, batch, row_weights=weights, pos_weight=pos_weight)
    factors = None if pos_weight is None else torch.as_tensor(pos_weight).double()
    theirs = binary_cross_entropy_with_logits(
        logits.double(),
        batch.dense_labels().double(),
        weights[:, None].double(),
        pos_weight=factors,
    )
    assert_close(ours, theirs.float(), rtol=1e-6, atol=0)

    def derivatives(loss):
        [first] = torch.autograd.grad(loss, logits, retain_graph=True)
        [again] = torch.autograd.grad(loss, logits, create_graph=True)
        return first, again, torch.autograd.grad(again.sum(), logits)

    assert_close(derivatives(3500 * ours), derivatives(3500 * theirs))


@pytest.mark.parametrize(
    ("logit", "label", "expected"),
    [
        (-30, 0, 9.357623e-14),
        (30, 1, 9.357623e-14),
        (-torch.inf, 0, 0),
        (torch.inf, 1, 0),
        (torch.inf, 0, torch.inf),
        (torch.nan, 0, torch.nan),
        (torch.nan, 1, torch.nan),
    ],
)
def test_the_fused_loss_at_the_extremes(logit, label, expected):
    loss = sparse_bce_with_logits(torch.full((1, 99), float(logit)), torch.full((1, 99), label))
    assert_close(loss, torch.tensor(float(expected)), rtol=1e-5, atol=0, equal_nan=True)


def test_gradients_that_are_kept_are_not_overwritten(dataset):
    model, kept = network("cpu"), []
    for batch in list(Loader(dataset, 100))[:6]:
        loss = sparse_bce_with_logits(logits := model(batch), batch)
        of_weight, of_logits = torch.autograd.grad(loss, [model[0].weight, logits])
        kept += [(part, part.clone()) for part in (of_weight._values()[1:], of_logits[1:])]
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C._functorch, "is_legacy_batchedtensor"),
        (torch._C, "_are_functorch_transforms_active"),
    ],
    ids=["batched", "transformed"],
)
def test_the_loss_does_without_what_is_private_to_torch(batch, monkeypatch, owner, name):
    logits = torch.linspace(-3, 3, 600, device=batch.device).view(50, 12)
    expected = binary_cross_entropy_with_logits(logits, batch.dense_labels())
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        found = sparse_bce_with_logits(logits, batch)
    assert_close(found, expected)


def test_transforms_follow_the_loss(dataset):
    batch, model = next(iter(Loader(dataset, 50))), network("cpu")

    def loss_of(logits):
        return sparse_bce_with_logits(logits, batch)

    logits = model(batch)
    [expected] = torch.autograd.grad(loss_of(logits), logits)
    assert_close(torch.func.grad(loss_of)(logits), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = loss_of(torch.autograd.forward_ad.make_dual(logits, torch.ones_like(logits)))
        assert_close(torch.autograd.forward_ad.unpack_dual(dual).tangent, expected.sum())
    many = torch.autograd.grad(loss_of(logits), logits, torch.ones(2), is_grads_batched=True)
    assert_close(many[0][1], expected)


def test_the_fused_loss_lets_logits_be_hooked_and_edited(batch):
    def gradient(create_graph):
        weight = torch.ones(batch.labels.shape, requires_grad=True)
        (logits := weight * 2).register_hook(torch.neg)
        loss = sparse_bce_with_logits(logits, batch, reduction="sum")
        logits.detach().sigmoid_()
        return torch.autograd.grad(loss, weight, create_graph=create_graph)[0]

    expected = -2 * (torch.tensor(2.0).sigmoid() - batch.dense_labels())
    assert_close(gradient(False), expected)
    assert_close(gradient(True), expected)


def test_a_penalty_on_the_sparse_gradient_reaches_later_layers(batch):
    first, scale = SparseLinear(60, 3, sparse=True), torch.ones(3, requires_grad=True)

    def of_penalty(hidden):
        [gradient] = torch.autograd.grad((hidden * scale).sum(), first.weight, create_graph=True)
        return torch.autograd.grad(scale.sum() + gradient.to_dense().square().sum(), scale)

    assert_close(of_penalty(first(batch)), of_penalty(batch.dense_features() @ first.weight))


def test_steps_are_counted_whatever_the_default_dtype():
    optimizer = LazyAdam([parameter := nn.Parameter(torch.ones(2, 2))])
    parameter.grad = torch.ones(2, 2).to_sparse(1)
    torch.set_default_dtype(torch.bfloat16)
    try:
        for _ in range(300):
            optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert optimizer.state[parameter]["step"].item() == 300
