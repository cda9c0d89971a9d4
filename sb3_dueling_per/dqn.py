"""Dueling double DQN with prioritized replay."""

from typing import ClassVar

import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.policies import BasePolicy
from torch.nn import functional as F

from sb3_dueling_per.algorithm import DuelingDoubleBase
from sb3_dueling_per.algorithm.validation import DiscreteActionsAlgorithm
from sb3_dueling_per.losses import LossOutput, compute_action_gaps
from sb3_dueling_per.networks import use_evaluation_mode
from sb3_dueling_per.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from sb3_dueling_per.replay import PrioritizedSamples


class DuelingDoubleDQN(DuelingDoubleBase, DQN, DiscreteActionsAlgorithm):
    """SB3's `DQN` with a dueling head, the double-Q target, prioritized replay and n-step returns."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _upstream_class = DQN
    _network_names = ("q_net", "q_net_target")

    def compute_loss(self, batch: PrioritizedSamples) -> LossOutput:
        """The importance-weighted loss of the n-step double-Q target. Override it to change the update.

        :param batch: Tensors on the model's device. `rewards`, `dones`, `discounts` and `weights` are
            `(batch_size, 1)`; `rewards` is the discounted sum over the n steps, and `discounts` is `gamma ** n`.
        """
        layout, scale = self.action_layout, self.return_scale
        actions = layout.encode_actions(batch.actions)
        q_values = self.q_net(batch.observations)

        with th.no_grad(), use_evaluation_mode(self.q_net):
            next_q_values = self.q_net_target(batch.next_observations)
            selection_q_values = self.q_net(batch.next_observations) if self.double_q else next_q_values
            next_actions = layout.select_greedy(selection_q_values, batch.next_action_masks)
            next_values = layout.gather_values(next_q_values, next_actions)
            targets = batch.rewards + (1 - batch.dones) * batch.discounts * next_values
            if self.advantage_learning:
                gaps = compute_action_gaps(layout, q_values, actions, batch.action_masks, scale)
                targets -= self.advantage_learning * gaps

        action_values = layout.gather_values(q_values, actions)
        td_errors = (targets - action_values) / scale
        losses = F.huber_loss(td_errors, th.zeros_like(td_errors), reduction="none", delta=self.huber_delta)
        return LossOutput((batch.weights * losses).mean(), td_errors.detach().flatten(), action_values.detach())

    _default_compute_loss = compute_loss
