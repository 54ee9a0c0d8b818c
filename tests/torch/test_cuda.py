import io

import numpy as np
import pytest
import torch
from helpers import python
from torch.utils.data import DataLoader

from daskload.torch import (
    FeatureDropout,
    Loader,
    RankingMetrics,
    SparseIterableDataset,
    ThresholdMetrics,
    sparse_bce_with_logits,
)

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
            shapes += batch.dense_features([0, 1]), batch.to(torch.bfloat16).feature_values
            assert all(tensor.is_cuda for tensor in shapes)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_host_never_waits_for_the_loss_or_the_metrics(dataset):
    every = RankingMetrics(), ThresholdMetrics(12)
    logits = torch.randn(50, 12, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for batch in Loader(dataset, 50, device="cuda"):
            sparse_bce_with_logits(logits, batch, pos_weight=np.arange(12.0)).backward()
            for metrics in every:
                metrics.update(logits, batch)
            RankingMetrics(also="mrr").update(logits, batch, exclude=batch.labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_batch_is_cast_on_its_way_back_while_the_gpu_lags(dataset, source):
    batch = next(iter(Loader(dataset, 50, device="cuda")))
    torch.cuda._sleep(30_000_000)
    back = batch.to("cpu", torch.float64, non_blocking=True)
    torch.cuda.synchronize()
    source.assert_holds(back)


def test_a_pinned_batchs_tensors_can_be_saved(dataset):
    batch, file = next(iter(Loader(dataset, 50))).pin_memory(), io.BytesIO()
    torch.save(batch.features, file)
    file.seek(0)
    assert torch.equal(torch.load(file).to_dense(), batch.dense_features())


@pytest.mark.slow
def test_metrics_and_sparse_layers_after_a_plain_init_process_group(dataset, tmp_path):
    script = f"""
import torch, torch.distributed as dist
from daskload.torch import *
dist.init_process_group(init_method="file://{tmp_path}/store", rank=0, world_size=1)
layer = SparseLinear(60, 12, sparse=True).cuda()
model = torch.nn.parallel.DistributedDataParallel(layer)
optimizer, metrics = LazyAdam(model.parameters()), RankingMetrics([12])
for batch in Loader({dataset.url!r}, 500, device="cuda"):
    logits = model(batch)
    sparse_bce_with_logits(logits, batch).backward()
    optimizer.step()
    metrics.update(logits, batch)
print(metrics.compute() == metrics.compute(across_ranks=False))
dist.destroy_process_group()
"""
    assert python("-c", script).stdout.splitlines()[-1] == "True"


def test_later_epochs_reserve_no_more_memory(dataset):
    loader, reserved = Loader(dataset, 500, device="cuda"), []
    torch.cuda.empty_cache()
    for _ in range(8):
        assert sum(map(len, loader)) == 1000
        torch.cuda.synchronize()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] == reserved[1]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_rank_opens_no_context_on_another_gpu(dataset):
    script = f"""
import torch
from daskload.torch import Loader
torch.cuda.set_device(1)
loader = Loader({dataset.url!r}, 50, device="cuda")
devices = {{batch.dense_features([0, 1]).device.index for batch in loader}}
print(devices, torch._C._cuda_hasPrimaryContext(0))
"""
    assert python("-c", script).stdout.strip() == "{1} False"


def test_a_pinned_batch_is_moved_and_cast_without_a_wait(dataset, source):
    batch = next(iter(Loader(dataset, 50))).pin_memory()
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved = batch.to("cuda", torch.float64)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved.feature_values.dtype == torch.float64
    source.assert_holds(moved)


def test_a_batch_stays_on_the_cpu_when_the_gpu_is_the_default(dataset):
    with torch.device("cuda"):
        batch = next(iter(Loader(dataset, 50)))
        assert all(t.is_cpu for t in (batch.features, batch.coo_labels(), batch.dense_labels([0])))


def test_dataloader_pins_batches(dataset, source):
    for batch in DataLoader(
        SparseIterableDataset(dataset, 100), None, num_workers=2, pin_memory=True
    ):
        assert batch.is_pinned()
        source.assert_holds(batch.to("cuda"))
