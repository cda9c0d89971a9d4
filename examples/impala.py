"""The residual network of IMPALA (Espeholt et al. 2018) as a features extractor. It runs on the PyTorch backend."""

import gymnasium as gym
import torch as th
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from sb3_dueling_per import DuelingDoubleDQN


class ResidualBlock(nn.Module):
    def __init__(self, channel_count):
        super().__init__()
        self.first, self.second = (nn.Conv2d(channel_count, channel_count, 3, padding=1) for _ in range(2))

    def forward(self, x):
        return x + self.second(self.first(x.relu()).relu())


class ImpalaCNN(BaseFeaturesExtractor):
    def __init__(self, observation_space, features_dim=256, channel_counts=(16, 32, 32)):
        super().__init__(observation_space, features_dim)
        self.layers = nn.Sequential()
        for inputs, outputs in zip((observation_space.shape[0], *channel_counts), channel_counts, strict=False):
            self.layers.extend([nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)])
            self.layers.extend([ResidualBlock(outputs), ResidualBlock(outputs)])
        flat_size = self.layers(th.zeros(1, *observation_space.shape)).numel()
        self.layers.extend([nn.ReLU(), nn.Flatten(), nn.Linear(flat_size, features_dim), nn.ReLU()])

    def forward(self, observations):
        return self.layers(observations)


if __name__ == "__main__":
    with gym.make("DoomBasic-v0") as env:
        policy_kwargs = {"features_extractor_class": ImpalaCNN, "net_arch": []}
        model = DuelingDoubleDQN("CnnPolicy", env, learning_rate=2e-4, policy_kwargs=policy_kwargs, seed=0)
        model.learn(40_000)
