"""Munchausen DQN (Vieillard et al. 2020): a soft one-step target, plus the clipped log-probability of the action."""

import torch as th

from sb3_dueling_per import DuelingDoubleDQN, LossOutput


class MunchausenDQN(DuelingDoubleDQN):
    temperature, bonus_weight = 0.03, 0.9

    def compute_loss(self, batch):
        scale, tau = self.return_scale, self.temperature
        with th.no_grad():
            log_policy = (self.q_net_target(batch.observations) / scale / tau).log_softmax(dim=1)
            bonus = self.bonus_weight * (tau * log_policy.gather(1, batch.actions)).clamp(min=-1)
            next_values = tau * (self.q_net_target(batch.next_observations) / scale / tau).logsumexp(1, keepdim=True)
            targets = batch.rewards / scale + bonus + (1 - batch.dones) * batch.discounts * next_values
        td_errors = targets - self.q_net(batch.observations).gather(1, batch.actions) / scale
        return LossOutput((batch.weights * td_errors**2 / 2).mean(), td_errors.detach().flatten())


model = MunchausenDQN("MlpPolicy", "CartPole-v1", n_steps=1, seed=0).learn(30_000)
