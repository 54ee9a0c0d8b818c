"""Optimizes a model that has both sparse gradients and dense ones: `LazyAdam`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from daskload.torch.nn.eager import suits_kernels
from daskload.torch.nn.touched_rows import adam_update

_AVERAGES = "exp_avg", "exp_avg_sq"
_IS_LAZY = "_daskload_is_lazy"


class LazyAdam(torch.optim.Optimizer):
    """Adam that updates only the rows of a parameter that a sparse gradient holds.

    It equals `torch.optim.SparseAdam` on sparse gradients and `torch.optim.Adam` on dense ones, and
    loads the state of either. With `SparseLinear(sparse=True)`, a step's cost follows the batch's
    entries, and not the number of features.

    Args:
        params: Parameters, or groups of them, as for any of torch's optimizers.
        lr: The learning rate.
        betas: How slowly the averages of the gradient and of its square change.
        eps: Added to the denominator.
        weight_decay: An L2 penalty, as Adam's. It reaches a row only when that is updated.

    Example:
        >>> model = daskload.torch.SparseLinear(dataset.n_features, dataset.n_labels, sparse=True)
        >>> optimizer = daskload.torch.LazyAdam(model.parameters(), lr=0.01)
        >>> daskload.torch.sparse_bce_with_logits(model(batch), batch).backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, settings)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add more parameters to optimize.

        Args:
            param_group: A dict with "params", and any settings of their own.
        """
        _check(self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from a saved state.

        Args:
            state_dict: That of a `LazyAdam`, an `Adam` or a `SparseAdam` with the same parameters.
        """
        for group in state_dict["param_groups"]:
            _check(self.defaults | group)
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group.setdefault("weight_decay", 0.0)  # SparseAdam has none
        for parameter, state in self.state.items():
            if state:
                state["step"] = _counter(float(state["step"]))
                if any(state[name].shape != parameter.shape for name in _AVERAGES):
                    raise ValueError(
                        f"The state is of a parameter of shape {tuple(state['exp_avg'].shape)}, "
                        f"not {tuple(parameter.shape)}. Load it into the model that saved it."
                    )

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        Args:
            closure: A function that computes the gradients first, and returns the loss.
        """
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            dense = []
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is None:
                    continue
                if not self.state[parameter]:
                    averages = {name: torch.zeros_like(parameter) for name in _AVERAGES}
                    self.state[parameter] = {"step": _counter(0), **averages}
                if not gradient.is_sparse and getattr(parameter, _IS_LAZY, False):
                    gradient = gradient.to_sparse(1)
                if gradient.is_sparse:
                    _sparse_step(parameter, gradient, self.state[parameter], group)
                else:
                    dense.append(parameter)
            _dense_step(dense, [self.state[parameter] for parameter in dense], group)
        return loss


def keep_lazy(parameter: Tensor) -> None:
    """Marks a parameter whose dense gradient stands for a sparse one: zero rows are untouched."""
    setattr(parameter, _IS_LAZY, True)


def _counter(step: float) -> Tensor:
    """Makes a step count in float32: the default dtype may be bfloat16, which stops at 256."""
    return torch.tensor(step, dtype=torch.float32, device="cpu")


def _check(group: dict[str, Any]) -> None:
    for name in "lr", "eps", "weight_decay":
        if not group[name] >= 0:
            raise ValueError(f"{name} must be 0 or more, not {group[name]}.")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']}.")
    for name in "amsgrad", "maximize", "decoupled_weight_decay":
        if group.get(name):
            raise ValueError(f"LazyAdam has no {name}. Use torch's optimizer for these parameters.")


def _dense_step(parameters: list[Any], states: list[dict[str, Any]], group: dict[str, Any]) -> None:
    gradients = [parameter.grad for parameter in parameters]
    means, squares, steps = ([state[name] for state in states] for name in (*_AVERAGES, "step"))
    is_fused = all(map(suits_kernels, [*parameters, *gradients, *means, *squares]))
    settings = {name: group[name] for name in ("lr", "eps", "weight_decay")}
    settings |= dict(zip(("beta1", "beta2"), group["betas"], strict=True))
    settings |= {"fused": is_fused or None, "has_complex": any(map(torch.is_complex, parameters))}
    if parameters:
        adam(
            parameters,
            gradients,
            means,
            squares,
            [],
            steps,
            amsgrad=False,
            maximize=False,
            **settings,
        )


def _sparse_step(
    parameter: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]
) -> None:
    if parameter.is_complex() or parameter.is_sparse:
        raise TypeError(
            "A parameter with a sparse gradient must be a dense tensor of real numbers."
        )
    state["step"] += 1
    beta1, beta2 = group["betas"]
    step = float(state["step"])
    step_size = float(group["lr"]) * math.sqrt(1 - beta2**step) / (1 - beta1**step)
    tensors = [parameter, *(state[name] for name in _AVERAGES)]
    if gradient.sparse_dim() == 1 and all(map(suits_kernels, tensors)):
        settings = [step_size, 1 - beta1, 1 - beta2, group["eps"], group["weight_decay"]]
        return adam_update(gradient, tensors, settings)
    gradient = gradient.coalesce()
    places, total = tuple(gradient.indices()), gradient.values()
    weight, mean, square = (tensor[places] for tensor in tensors)
    if group["weight_decay"]:
        total = total.add(weight, alpha=group["weight_decay"])
    mean.lerp_(total, 1 - beta1)
    square.lerp_(total.square(), 1 - beta2)
    weight.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-step_size)
    for tensor, rows in zip(tensors, (weight, mean, square), strict=True):
        tensor[places] = rows
    return None
