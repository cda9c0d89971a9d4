"""Saliency maps of the value and advantage streams (Wang et al. 2016)."""

from typing import Any

import numpy as np
import torch as th

from sb3_dueling_per.algorithm import DuelingDoubleBase


def compute_saliency_maps(
    model: DuelingDoubleBase, observations: Any, actions: np.ndarray, image_key: str | None = None
) -> list[np.ndarray]:
    """Return the gradient magnitudes of V(s) and of A(s, a) at each pixel, each `(height, width)` and from 0 to 1.

    :param model: A model with image observations.
    :param observations: A batch of one observation.
    :param actions: A batch of one action.
    :param image_key: The key of the image in a `Dict` observation.
    """
    tensors = model.policy.obs_to_tensor(observations)[0]
    inputs: dict[Any, th.Tensor] = tensors if isinstance(tensors, dict) else {None: tensors}
    pixels = inputs[image_key] = inputs[image_key].float().requires_grad_()
    network, layout = getattr(model, "quantile_net", None) or model.q_net, model.action_layout
    outputs = network(inputs.get(None, inputs)).reshape(-1, layout.output_size).mean(dim=0)  # over any quantiles
    # The advantages of each branch average 0.
    value = th.stack([branch.mean() for branch in outputs.split(layout.branch_sizes)]).sum()
    advantage = outputs[layout.encode_actions(actions)[0].tolist()].sum() - value
    saliency_maps = []
    for stream in (value, advantage):
        magnitudes = th.autograd.grad(stream, pixels, retain_graph=True)[0].abs().sum(dim=1, keepdim=True)
        smoothed = th.nn.functional.avg_pool2d(magnitudes, 3, stride=1, padding=1)[0, 0]
        saliency_maps.append((smoothed / smoothed.max().clamp_min(1e-12)).numpy(force=True))
    return saliency_maps
