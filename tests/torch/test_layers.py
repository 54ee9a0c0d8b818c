"""The sparse layers with the rest of torch: saving, clipping, ranks, compiling and exporting."""

import copy
import io

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from daskload.torch import LazyAdam, Loader, SampledOutput, SparseLinear, sparse_bce_with_logits


class Network(nn.Module):
    def __init__(self, sparse=True, pos_weight=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = SparseLinear(60, 4, sparse=sparse)
        self.last = SampledOutput(4, 12, n_negatives=3, sparse=sparse, pos_weight=pos_weight)

    def forward(self, batch):
        return self.last(self.first(batch), batch, reduction="sum")


def gradients(model):
    return {name: parameter.grad.to_dense() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("pos_weight", [3, np.arange(12.0)], ids=["one", "each"])
@pytest.mark.parametrize("is_saved", [True, False], ids=["saved", "only given"])
@pytest.mark.parametrize("assign", [True, False])
def test_a_model_built_on_the_meta_device_gets_its_pos_weight(batch, pos_weight, is_saved, assign):
    """Earlier releases saved no `pos_weight`."""
    trained = Network(pos_weight=pos_weight).to(batch.device)
    state = {k: v for k, v in trained.state_dict().items() if is_saved or "pos_weight" not in k}
    with torch.device("meta"):
        model = Network(pos_weight=pos_weight)
    if not assign:
        model.to_empty(device=batch.device).last.pos_weight.fill_(torch.nan)
    model.load_state_dict(state, assign=assign)
    assert_close(model.last.pos_weight, trained.last.pos_weight)
    assert_close(model(batch), trained(batch))


@pytest.mark.parametrize("pos_weight", [None, 7])
def test_a_saved_pos_weight_is_loaded_whatever_the_layer_was_given(pos_weight):
    model = Network(pos_weight=pos_weight)
    model.load_state_dict(Network(pos_weight=3).state_dict())
    assert model.last.pos_weight.tolist() == [3] * 12


@pytest.mark.parametrize(
    "make", [lambda: SparseLinear(5, 3), lambda: SampledOutput(5, 3, pos_weight=[1, 2, 3])]
)
def test_reset_parameters_gives_a_new_layer(make):
    torch.manual_seed(0)
    expected = make().state_dict()
    with torch.device("meta"):
        layer = make()
    torch.manual_seed(0)
    layer.to_empty(device="cpu").reset_parameters()
    assert_close(layer.state_dict(), expected)


@pytest.mark.parametrize("foreach", [None, False])
@pytest.mark.parametrize(
    "clip",
    [
        lambda parameters, **more: nn.utils.clip_grad_norm_(parameters, 0.5, **more),
        lambda parameters, **more: nn.utils.clip_grad_norm_(parameters, 0.5, "inf", **more),
        lambda parameters, **more: nn.utils.clip_grad_value_(parameters, 0.5, **more),
    ],
    ids=["norm", "greatest", "value"],
)
def test_sparse_gradients_are_clipped_as_dense_ones(dataset, device, clip, foreach):
    def clipped(sparse):
        model = Network(sparse).to(device)
        for batch in Loader(dataset, 500, device=device):  # so that rows are there twice
            model(batch).backward()
        norm = clip(model.parameters(), foreach=foreach)
        assert model.first.weight.grad.is_sparse == model.last.bias.grad.is_sparse == sparse
        return norm, gradients(model)

    assert_close(clipped(True), clipped(False), rtol=1e-5, atol=1e-5)


def test_what_would_make_a_sparse_tensor_dense_is_still_refused():
    matrix = torch.eye(2).to_sparse()
    with pytest.raises(NotImplementedError):
        matrix.clamp_(min=1)
    with pytest.raises(RuntimeError, match="sparse tensor"):
        torch.linalg.vector_norm(matrix, dim=0)


@pytest.fixture
def one_rank(tmp_path):
    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_distributed_checkpoint_knows_the_parameters_by_their_released_names(one_rank):
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = nn.parallel.DistributedDataParallel(Network())
    optimizer = LazyAdam(model.parameters())
    weights, averages = get_state_dict(model, optimizer)
    names = ["first.weight", "first.bias", "last.weight", "last.bias"]
    assert list(weights) == list(averages["state"]) == names
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=averages)


def reduce_as_nccl_does(state, bucket):
    if bucket.buffer().is_sparse:
        raise RuntimeError("NCCL does not support all_reduce with sparse tensors")
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future


@pytest.mark.parametrize("make", [LazyAdam, torch.optim.SGD])
def test_a_backend_without_sparse_tensors_trains_the_same_weights(
    dataset, one_rank, monkeypatch, make
):
    def trained(model):
        optimizer = make(model.parameters(), lr=0.02)
        for batch in list(Loader(dataset, 2))[:8]:
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        return list(model.parameters())

    expected = trained(Network())
    monkeypatch.setattr(dist, "get_backend_config", lambda: "cpu:nccl")
    parallel = nn.parallel.DistributedDataParallel(Network())
    parallel.register_comm_hook(None, reduce_as_nccl_does)
    assert_close(trained(parallel), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "given"),
    [("inductor", lambda batch: batch), ("aot_eager", lambda batch: batch.features)],
    ids=["a batch", "a CSR tensor"],
)
def test_a_compiled_sparse_layer_trains_as_a_plain_one(dataset, backend, given):
    torch.compiler.reset()
    plain = SparseLinear(60, 12, sparse=True)
    compiled = torch.compile(copy.deepcopy(plain), backend=backend)
    for model in plain, compiled:
        optimizer = LazyAdam(model.parameters(), 0.01)
        for batch in Loader(dataset, 400):
            optimizer.zero_grad()
            sparse_bce_with_logits(model(given(batch)), batch).backward()
            optimizer.step()
        assert model.weight.grad.is_sparse
    assert_close(compiled.weight, plain.weight)


@pytest.mark.slow
def test_a_compiled_sampled_output_gives_the_same_gradients(batch):
    torch.compiler.reset()
    plain, compiled = Network().to(batch.device), Network().to(batch.device)
    plain(batch).backward()
    torch.compile(compiled, backend="aot_eager")(batch).backward()
    assert compiled.last.weight.grad.is_sparse
    assert_close(gradients(compiled), gradients(plain))


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.5", reason="its compiler cannot trace a batch")
@pytest.mark.parametrize("sparse", [False, True], ids=["training", "predicting"])
def test_without_sparse_gradients_the_layer_and_the_loss_are_one_graph(batch, sparse):
    torch.compiler.reset()
    layer = SparseLinear(60, 12, sparse=sparse).to(batch.device)

    def loss(batch):
        return sparse_bce_with_logits(layer(batch), batch, pos_weight=2.0)

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    with torch.set_grad_enabled(not sparse):
        assert_close(compiled(batch), loss(batch))
        if batch.device.type == "cpu":  # a failed check would end a GPU's context
            batch.label_values.mul_(2)
            with pytest.raises(RuntimeError, match="from 0 to 1"):
                compiled(batch)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.8", reason="it has no AdditionalInputs")
@pytest.mark.parametrize("sparse", [False, True])
def test_an_exported_model_takes_other_batches(dataset, sparse):
    model = nn.Sequential(SparseLinear(60, 4, sparse=sparse), nn.ReLU(), SampledOutput(4, 12))
    first, second, other = (next(iter(Loader(dataset, n_rows))) for n_rows in (5, 9, 30))
    examples = torch.export.AdditionalInputs()
    examples.add((first,))
    examples.add((second,))
    program = torch.export.export(model, (first,), dynamic_shapes=examples)
    assert_close(program.module()(other), model(other))

    program.example_inputs, file = None, io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    assert_close(torch.export.load(file).module()(other), model(other))

    as_many_rows = next(iter(Loader(dataset, 5, seed=1)))
    of_tensors = torch.export.export(model, (first.features,)).module()
    assert_close(of_tensors(as_many_rows.features), model(as_many_rows))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(5,), (7, 5)], ids=["shared", "each row's own"])
def test_some_labels_logits_and_gradients_are_those_of_all(sparse, shape):
    torch.manual_seed(0)
    layer, hidden = SampledOutput(16, 9, sparse=sparse), torch.randn(7, 16, requires_grad=True)
    labels, factors = torch.randint(9, shape), torch.randn(7, 5)  # with repeats
    inputs = hidden, layer.weight, layer.bias
    expected = (hidden @ layer.weight.T + layer.bias.T).gather(1, labels.expand(7, 5))
    found = layer.logits(hidden, labels)
    assert_close(found, expected)
    ours, plain = (
        torch.autograd.grad((each * factors).sum(), inputs) for each in (found, expected)
    )
    assert ours[1].is_sparse == sparse
    assert_close([each.to_dense() for each in ours], list(plain))
