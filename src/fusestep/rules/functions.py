"""The two functions that a rule may call besides torch's. The compiler replaces both when it traces a rule."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_unary

from fusestep.errors import InvalidTensor
from fusestep.rules.orthogonalization import JORDAN, Orthogonalization


def global_sum(tensor: Tensor) -> Tensor:
    """Add up ``tensor`` over all of the optimizer's parameters that have this rule and a gradient.

    The sum spans groups, devices and ranks, and counts each replica once. It is what shared state may depend on; see
    ``fusestep.State``. Outside an optimizer there is only the one tensor, so this is ``tensor.sum()``.

    Args:
        tensor: Any value of the rule, such as ``grad.square()`` or ``param.norm()``.

    Returns:
        A float64 tensor with no dimensions.

    Examples:
        >>> import fusestep
        >>> @fusestep.rule
        ... def normalized(param, grad, *, lr):
        ...     return param - lr * grad / fusestep.rules.global_sum(grad.abs())
        >>> a, b = (torch.nn.Parameter(torch.zeros(size)) for size in (1, 3))
        >>> opt = fusestep.FusedOptimizer([a, b], normalized, lr=1.0)
        >>> (a.sum() + b.sum()).backward()
        >>> opt.step()
        >>> a.tolist()
        [-0.25]
    """
    if has_torch_function_unary(tensor):
        return handle_torch_function(global_sum, (tensor,), tensor)
    return tensor.sum().to(torch.float64)


def orthogonalize(
    matrix: Tensor,
    *,
    ns_coefficients: Sequence[float] | Sequence[Sequence[float]] | Literal["polar_express"] = JORDAN,
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = "none",
    ns_dtype: torch.dtype | None = None,
    eps_mode: str = "clamp",
    other_ranks: str | None = None,
) -> Tensor:
    """Bring the singular values of a matrix near 1, by Newton-Schulz steps. A rule may call this once.

    The keywords are those of ``fusestep.Muon``, which explains them. They must be Python values: write them out, or
    take them from keywords that the rule declares ``static``. Outside an optimizer, the steps are plain matrix products
    in the dtype of ``matrix``.

    Args:
        matrix: A value with the parameter's shape.
        ns_coefficients: The polynomial of each step.
        eps: Keeps the norm by which the matrix is first divided from zero.
        ns_steps: The number of steps.
        adjust_lr_fn: The factor on the result for its shape. ``"none"``, the default here, leaves it as it is.
        ns_dtype: The precision of the steps inside an optimizer.
        eps_mode: How ``eps`` enters the norm.
        other_ranks: How to treat a parameter that is not 2D. With ``"flatten"``, an optimizer shows the whole rule such
            a parameter as that one matrix, so its rows are the first axis.

    Returns:
        A tensor with the shape and the dtype of ``matrix``.

    Examples:
        >>> import fusestep
        >>> matrix = torch.diag(torch.tensor([9.0, 0.1]))
        >>> result = fusestep.rules.orthogonalize(matrix, ns_coefficients="polar_express", ns_steps=8)
        >>> result.round(decimals=2).tolist()
        [[1.0, 0.0], [0.0, 1.0]]
    """
    keywords: dict[str, Any] = {key: value for key, value in locals().items() if key != "matrix"}
    if has_torch_function_unary(matrix):
        return handle_torch_function(orthogonalize, (matrix,), matrix, **keywords)
    options = Orthogonalization.read(keywords)
    if problem := options.problem(matrix):
        raise InvalidTensor(f"the tensor {problem}")
    if (stacked := options.stacked_axes(matrix.shape)) is None:
        return matrix.clone()

    x, iteration = matrix.flatten(stacked + 1), options.iteration
    rows, columns = x.shape[-2:]
    x = x.mT if rows > columns else x
    norm = torch.linalg.matrix_norm(x, keepdim=True)
    x = x / (norm.square() + iteration.softening**2).sqrt().clamp(min=max(iteration.floor, 1e-30))
    for a, b, c in iteration.steps:
        gram = x @ x.mT
        x = a * x + (b * gram + c * gram @ gram) @ x
    return torch.reshape(x.mT if rows > columns else x, matrix.shape) * options.gain(rows, columns)
