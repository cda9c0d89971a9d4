"""Conservative Q-learning (Kumar et al. 2020): lower the values of the actions that a fixed dataset lacks."""

from sb3_dueling_per import DuelingDoubleDQN


class ConservativeDQN(DuelingDoubleDQN):
    penalty_weight = 1.0

    def compute_loss(self, batch):
        output = super().compute_loss(batch)
        q_values = self.q_net(batch.observations) / self.return_scale
        penalties = q_values.logsumexp(dim=1, keepdim=True) - q_values.gather(1, batch.actions)
        return output._replace(loss=output.loss + self.penalty_weight * (batch.weights * penalties).mean())


collector = DuelingDoubleDQN("MlpPolicy", "CartPole-v1", seed=0).learn(20_000)
collector.save_replay_buffer("dataset")

model = ConservativeDQN("MlpPolicy", "CartPole-v1", seed=0)
model.load_replay_buffer("dataset")
model.train(gradient_steps=collector.num_timesteps // 4, batch_size=64)  # no env steps
