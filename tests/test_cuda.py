import pytest
import torch
from torch.utils.data import DataLoader

from daskload.torch import FeatureDropout, Loader, SparseIterableDataset

pytestmark = pytest.mark.cuda


def test_batches_stay_right_when_the_gpu_lags_behind_the_host(dataset, source):
    """Memory reused too early, or read before its copy, would show as other rows."""
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in Loader(dataset, 2, device="cuda"):
            torch.cuda._sleep(3_000_000)
            results.append((batch.row_ids, batch.dense_features()))
    torch.cuda.synchronize()
    rows, values = (torch.cat(each).cpu().numpy() for each in zip(*results, strict=True))
    assert (values == source.features[rows].toarray()).all()


def test_the_host_never_waits_for_the_gpu(dataset):
    columns = torch.arange(5, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in Loader(dataset, 50, device="cuda", transform=FeatureDropout()):
            shapes = batch.features, batch.labels, batch.coo_features(), batch.dense_labels()
            shapes += batch.dense_features(columns), *batch.padded_features()
            assert all(tensor.is_cuda for tensor in shapes)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_dataloader_pins_batches(dataset, source):
    for batch in DataLoader(
        SparseIterableDataset(dataset, 100), None, num_workers=2, pin_memory=True
    ):
        assert batch.is_pinned()
        source.assert_holds(batch.to("cuda"))
