"""Train in the corridor from skill 1, and raise the skill whenever the agent wins 80% of its recent episodes."""

from stable_baselines3.common.callbacks import BaseCallback

import doom_envs
from sb3_dueling_per import DuelingDoubleDQN


class SkillCurriculum(BaseCallback):
    def __init__(self, min_success_rate=0.8, episode_count=100):
        super().__init__()
        self.min_success_rate, self.episode_count = min_success_rate, episode_count
        self.successes = []

    def _on_step(self):
        skill = self.training_env.get_attr("skill", 0)[0]
        self.logger.record("curriculum/skill", skill)
        for done, info in zip(self.locals["dones"], self.locals["infos"], strict=True):
            if done:
                self.successes = [*self.successes, info["is_success"]][-self.episode_count :]
        if skill < 5 and sum(self.successes) >= self.min_success_rate * self.episode_count:
            self.training_env.set_attr("skill", skill + 1)  # takes effect at each env's next reset
            self.successes = []
        return True


if __name__ == "__main__":
    envs = doom_envs.make_vec_env("DeadlyCorridor-v0", n_envs=4, skill=1)
    model = DuelingDoubleDQN("CnnPolicy", envs, batch_size=128, train_freq=8, seed=0)
    model.learn(500_000, SkillCurriculum())
    print(f"final skill: {envs.get_attr('skill', 0)[0]}")
    envs.close()
