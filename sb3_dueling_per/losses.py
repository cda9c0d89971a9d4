"""The parts that the default losses share."""

from typing import NamedTuple

import torch as th

from sb3_dueling_per.actions import ActionLayout

GAP_LIMIT = 1.0  # advantage learning clips an action's gap at this many return scales (Vieillard et al. 2020)


class LossOutput(NamedTuple):
    """The result of `compute_loss`.

    :param loss: A scalar, with the importance weights applied.
    :param td_errors: `(batch_size,)`. Their absolute values set the priorities.
    :param q_values: The values of the batch's actions, for `train/mean_q`. Optional.
    """

    loss: th.Tensor
    td_errors: th.Tensor
    q_values: th.Tensor | None = None


def compute_action_gaps(
    layout: ActionLayout, q_values: th.Tensor, actions: th.Tensor, masks: th.Tensor | None, scale: th.Tensor | float
) -> th.Tensor:
    """`min(max Q(s, ·) - Q(s, a), GAP_LIMIT * scale)`, as `(batch_size, 1)`.

    :param layout: The model's `action_layout`.
    :param q_values: `(batch_size, output_size)`.
    :param actions: Output indices, `(batch_size, branch_count)`.
    :param masks: True for each valid choice, `(batch_size, mask_size)`.
    :param scale: The model's `return_scale`.
    """
    greedy_q_values = layout.gather_values(q_values, layout.select_greedy(q_values, masks))
    return (greedy_q_values - layout.gather_values(q_values, actions)).clamp(max=GAP_LIMIT * scale)


def compute_quantile_losses(quantiles: th.Tensor, targets: th.Tensor, huber_delta: float = 1.0) -> th.Tensor:
    """Each sample's quantile Huber loss (Dabney et al. 2018), as `(batch_size, 1)`.

    sb3-contrib's function averages over the batch, so it cannot apply importance weights.

    :param quantiles: `(batch_size, n_quantiles)`.
    :param targets: `(batch_size, n_quantiles)`.
    :param huber_delta: The error above which the loss is linear.
    """
    n_quantiles = quantiles.shape[1]
    levels = (th.arange(n_quantiles, device=quantiles.device)[:, None] + 0.5) / n_quantiles
    quantiles, targets = th.broadcast_tensors(quantiles[:, :, None], targets[:, None, :])
    losses = th.where(targets < quantiles, 1 - levels, levels) * th.nn.functional.huber_loss(
        quantiles, targets, reduction="none", delta=huber_delta
    )
    return losses.mean(dim=2).sum(dim=1, keepdim=True)
