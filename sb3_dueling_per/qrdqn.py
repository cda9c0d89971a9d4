"""Dueling double quantile-regression DQN with prioritized replay."""

from typing import ClassVar

import torch as th
from sb3_contrib import QRDQN
from stable_baselines3.common.policies import BasePolicy

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.algorithm.validation import DiscreteActionsAlgorithm
from sb3_dueling_per.losses import LossOutput, compute_action_gaps, compute_quantile_losses
from sb3_dueling_per.networks import use_evaluation_mode
from sb3_dueling_per.policies import QuantileCnnPolicy, QuantileMlpPolicy, QuantileMultiInputPolicy
from sb3_dueling_per.replay import PrioritizedSamples


class DuelingDoubleQRDQN(DuelingDoubleBase, QRDQN, DiscreteActionsAlgorithm):  # type: ignore[misc]
    """sb3-contrib's `QRDQN` with a dueling quantile head, the double target, prioritized replay and n-step returns.

    `policy_kwargs` takes `n_quantiles`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": QuantileMlpPolicy,
        "CnnPolicy": QuantileCnnPolicy,
        "MultiInputPolicy": QuantileMultiInputPolicy,
    }
    _upstream_class = QRDQN
    _network_names = ("quantile_net", "quantile_net_target")

    def compute_loss(self, batch: PrioritizedSamples) -> LossOutput:
        """The importance-weighted quantile Huber loss of the n-step double target. The TD error is that of the means.

        :param batch: As for `DuelingDoubleDQN.compute_loss`.
        """
        layout, scale = self.action_layout, self.return_scale
        actions = layout.encode_actions(batch.actions)
        quantiles = self.quantile_net(batch.observations)

        with th.no_grad(), use_evaluation_mode(self.quantile_net):
            next_quantiles = self.quantile_net_target(batch.next_observations)
            selection_quantiles = self.quantile_net(batch.next_observations) if self.double_q else next_quantiles
            next_actions = layout.select_greedy(selection_quantiles.mean(dim=1), batch.next_action_masks)
            next_values = layout.gather_values(next_quantiles, next_actions)
            targets = batch.rewards + (1 - batch.dones) * batch.discounts * next_values
            if self.advantage_learning:
                gaps = compute_action_gaps(layout, quantiles.mean(dim=1), actions, batch.action_masks, scale)
                targets -= self.advantage_learning * gaps

        action_quantiles = layout.gather_values(quantiles, actions)
        losses = compute_quantile_losses(action_quantiles / scale, targets / scale, self.huber_delta)
        td_errors = (targets - action_quantiles.detach()).mean(dim=1) / scale
        return LossOutput((batch.weights * losses).mean(), td_errors, action_quantiles.detach())

    _default_compute_loss = compute_loss
