"""The copy to a GPU, under the stand-in. test_cuda.py has the tests that need a real one."""

import pickle

import numpy as np
import pytest
import torch
from cuda_stand_in import Gpus, MisuseError, Stream, join_an_nccl_group

from daskload.torch import (
    FeatureDropout,
    Loader,
    RankingMetrics,
    SparseLinear,
    ThresholdMetrics,
    sparse_bce_with_logits,
    transfer,
)

WEIGHTS = np.arange(1.0, 1001)


def train_on_the_second_gpu(gpus, dataset, source, device="cuda:1"):
    """As the second rank of a machine does."""
    torch.cuda.set_device(1)
    loader = Loader(dataset, 100, weights=WEIGHTS, device=device)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            results = [(b.row_ids, b.dense_features(), b.weights * 1) for b in loader]
            assert not gpus.host_waits, "the host waited"
            for rows, features, weights in results:
                assert (rows.device.type, features.device) == ("cpu", torch.device("cuda:1"))
                np.testing.assert_array_equal(
                    features.cpu(), source.features[rows.numpy()].toarray()
                )
                np.testing.assert_allclose(weights.cpu(), 500.5 / (rows + 1), 1e-6)
            gpus.host_waits.clear()
    assert gpus.contexts == {1}, "another GPU was touched"


@pytest.mark.parametrize("device", ["cuda", "cuda:1"])
def test_batches_reach_their_gpu_safely_and_touch_no_other(gpus, dataset, source, device):
    train_on_the_second_gpu(gpus, dataset, source, device)


def test_a_loader_for_a_gpu_that_is_not_current_touches_no_other(gpus, dataset):
    for batch in Loader(dataset, 500, device="cuda:1"):
        assert batch.dense_features([0, 1]).device == torch.device("cuda:1")
    assert (gpus.contexts, torch.cuda.current_device()) == ({1}, 0)


def test_all_epochs_and_loaders_share_one_side_stream(gpus, dataset):
    loader = Loader(dataset, 500, device="cuda")
    for each in (loader, loader, pickle.loads(pickle.dumps(loader))):
        assert len(list(each)) == 2
    assert len(gpus.side_streams) == 1


def test_the_host_never_waits_for_a_shape(gpus, dataset, source):
    columns, chosen = torch.tensor([5, 0]).pin_memory(), []
    for batch in Loader(dataset, 500, weights=WEIGHTS, device="cuda", transform=FeatureDropout(0)):
        shapes = batch.features, batch.labels, batch.coo_features(), batch.dense_labels([0, 1])
        shapes += batch.padded_features()
        shapes += (batch.dense_features(np.zeros((500, 2), int)),)
        assert all(tensor.is_cuda for tensor in shapes)
        chosen.append((batch.row_ids, batch.dense_features(columns)))
    assert gpus.host_waits == []
    for rows, values in chosen:
        np.testing.assert_array_equal(
            values.cpu(), source.features[rows.numpy()][:, [5, 0]].toarray()
        )


def test_a_pinned_batch_is_moved_and_cast_without_a_wait(gpus, dataset, source):
    batch = next(iter(Loader(dataset, 50, weights=WEIGHTS))).pin_memory()
    moved = batch.to("cuda:1", torch.float64)
    assert (moved.weights.device, moved.weights.dtype) == (torch.device("cuda:1"), torch.float64)
    assert gpus.host_waits == []
    source.assert_holds(moved.to("cpu"))


def test_metrics_stay_on_the_batchs_gpu(gpus, dataset):
    def measured(device):
        metrics = RankingMetrics(propensities=np.linspace(0.1, 1, 12))
        for batch in Loader(dataset, 500, device=device):
            metrics.update(batch.dense_features()[:, :12], batch)
        return metrics.compute()

    assert measured("cuda:1") == measured("cpu")


@pytest.mark.parametrize("backend", ["undefined", "nccl"])
@pytest.mark.parametrize("make", [RankingMetrics, lambda: ThresholdMetrics(12)], ids=["k", "f1"])
def test_under_nccl_metrics_are_reduced_on_their_own_gpu(gpus, dataset, monkeypatch, backend, make):
    """A plain `init_process_group()` makes NCCL alone, and calls that "undefined"."""
    metrics = make()
    for batch in Loader(dataset, 500, device="cuda:1"):
        metrics.update(batch.dense_features()[:, :12] - 0.5, batch)
    alone = metrics.compute()
    devices = join_an_nccl_group(monkeypatch, backend)
    assert metrics.compute() == alone
    assert set(devices) == {torch.device("cuda:1")}
    assert gpus.contexts == {1}
    torch.cuda.set_device(1)
    assert set(make().compute().values()) == {0}  # a rank that had no batch
    assert set(devices) == {torch.device("cuda:1")}


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_cast_reads_nothing_that_is_still_on_its_way_to_the_cpu(gpus, dataset, dtype):
    batch = next(iter(Loader(dataset, 50, weights=WEIGHTS, device="cuda")))
    back = batch.to("cpu", dtype, non_blocking=True)
    assert gpus.host_waits == []
    with pytest.raises(MisuseError, match="before the copy into it"):
        back.feature_values.sum()
    torch.cuda.synchronize()
    assert torch.equal(back.dense_features(), batch.dense_features().cpu().to(dtype))
    assert torch.equal(back.weights, batch.weights.cpu().to(dtype))


@pytest.mark.parametrize("pos_weight", [np.arange(1.0, 13), 3.0], ids=["array", "number"])
def test_the_host_never_waits_for_the_loss(gpus, dataset, pos_weight):
    def loss(device):
        batch = next(iter(Loader(dataset, 50, device=device)))
        logits = batch.dense_features()[:, :12]
        return sparse_bce_with_logits(logits, batch, pos_weight=pos_weight)

    found = loss("cuda:1")
    assert gpus.host_waits == []
    torch.testing.assert_close(found.cpu(), loss("cpu"))


def test_the_host_never_waits_for_the_metrics(gpus, dataset):
    every = RankingMetrics(propensities=np.linspace(0.1, 1, 12)), ThresholdMetrics(12)
    for batch in Loader(dataset, 500, device="cuda:1"):
        for metrics in every:
            metrics.update(batch.dense_features()[:, :12], batch)
            metrics.update(np.ones((500, 12)), batch)
    assert gpus.host_waits == []


def test_labels_that_are_no_targets_are_refused_on_a_gpu(gpus, dataset):
    batch = next(iter(Loader(dataset, 50, device="cuda")))
    batch.label_values.mul_(2)
    with pytest.raises(RuntimeError, match="from 0 to 1"):
        sparse_bce_with_logits(batch.dense_features()[:, :12], batch)
    assert gpus.host_waits == []


def test_a_gpus_tensors_have_memory_of_their_own(gpus, dataset):
    """`torch.save` refuses views of one storage that differ in dtype."""
    loaded = next(iter(Loader(dataset, 50, device="cuda")))
    pinned = next(iter(Loader(dataset, 50))).pin_memory()
    for batch in loaded, pinned, pinned.to("cuda"):
        tensors = batch.feature_indices, batch.feature_values, batch.label_indices
        assert len({tensor.untyped_storage().data_ptr() for tensor in tensors}) == 3


def skip(*arguments):
    pass


def one_buffer_for_all(monkeypatch):
    buffer = torch.empty(2**20, dtype=torch.uint8, pin_memory=True)
    send = transfer.CudaTransfer.send

    def send_and_reuse(*arguments):
        sent = send(*arguments)
        buffer.zero_()
        return sent

    def allocate(sizes):
        buffers = []
        for n_bytes in sizes.tolist():
            used.append(used[-1] + n_bytes)
            buffers.append(buffer[used[-2] : used[-1]])
        return buffers, [each.data_ptr() for each in buffers]

    used = [0]
    monkeypatch.setattr(transfer, "_allocate_pinned", allocate)
    monkeypatch.setattr(transfer.CudaTransfer, "send", send_and_reuse)


def without_the_threads_device(monkeypatch):
    torch.cuda.set_device(1)
    monkeypatch.setattr(torch.cuda, "set_device", skip)


@pytest.mark.parametrize(
    ("mutate", "complaint"),
    [
        (lambda patch: patch.setattr(Stream, "wait_event", skip), "before another stream"),
        (lambda patch: patch.setattr(torch.Tensor, "record_stream", skip), "could be reused"),
        (lambda patch: patch.setattr(Gpus, "_pin", lambda _, tensor: tensor), "host waited"),
        (without_the_threads_device, "another GPU"),
        (one_buffer_for_all, "reused before the copy"),
    ],
    ids=["wait_event", "record_stream", "pinning", "set_device", "a new buffer"],
)
def test_the_stand_in_notices_what_is_left_out(
    gpus, dataset, source, monkeypatch, mutate, complaint
):
    mutate(monkeypatch)
    with pytest.raises(AssertionError, match=complaint):
        train_on_the_second_gpu(gpus, dataset, source)


def test_the_stand_in_notices_a_wrong_device(gpus, dataset):
    batch = next(iter(Loader(dataset, 50, device="cuda:1")))
    with pytest.raises(MisuseError, match="several devices"):
        SparseLinear(60, 2)(batch)
    with pytest.raises(MisuseError, match="several devices"):
        batch.weights * torch.ones(50, device="cuda")
