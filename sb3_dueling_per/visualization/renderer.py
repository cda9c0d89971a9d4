"""Renders an agent's greedy episodes as dashboard frames."""

from collections.abc import Generator
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, maybe_transpose

from doom_envs.env import TICS_PER_SECOND, DoomEnv
from sb3_dueling_per.actions import ActionLayout
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.episodes import Episode
from sb3_dueling_per.experiments.evaluation import select_greedy_actions
from sb3_dueling_per.visualization.dashboard import Dashboard, Decision
from sb3_dueling_per.visualization.saliency import compute_saliency_maps

ATARI_STEPS_PER_SECOND = 15
DEFAULT_MAX_RENDERED_STEPS = 1_000


class EpisodeRenderer:
    """Owns one env, which `close` releases. `fps` is the game's real-time frame rate.

    :param agent: The agent. `seed`, `skill` and `max_episode_steps` are those of its `make_evaluation_env`.
    :param episode_count: The number of episodes that `render_frames` runs. Their results are appended to `episodes`.
    :param show_saliency: Overlay the saliency maps on the network's input image.
    """

    def __init__(
        self,
        agent: Agent,
        episode_count: int,
        seed: int = 0,
        skill: int | None = None,
        max_episode_steps: int | None = None,
        show_saliency: bool = False,
    ) -> None:
        self._model, self.episode_count, self._show_saliency = agent.model, episode_count, show_saliency
        self.episodes: list[Episode] = []
        space = agent.model.observation_space
        subspaces: dict[Any, spaces.Space] = space.spaces if isinstance(space, spaces.Dict) else {None: space}
        image_keys = [key for key, subspace in subspaces.items() if is_image_space(subspace)]
        if show_saliency and not image_keys:
            raise ValueError(f"--saliency requires image observations, and {agent.env_id} has {space}")
        self._image_key = "screen" if "screen" in image_keys else next(iter(image_keys), None)
        self._image_space = subspaces[self._image_key] if image_keys else None
        self._layout = ActionLayout(agent.model.action_space, joint=False)
        self._envs = agent.make_evaluation_env(
            1,
            seed,
            skill,
            max_episode_steps,
            default_max_episode_steps=DEFAULT_MAX_RENDERED_STEPS,
            render_mode="rgb_array",
        )
        self._game = self._envs.get_attr("unwrapped")[0]
        self.fps = TICS_PER_SECOND if isinstance(self._game, DoomEnv) else self._game.metadata.get("render_fps") or 30
        if hasattr(self._game, "ale"):
            self.fps = ATARI_STEPS_PER_SECOND

    def render_frames(self) -> Generator[np.ndarray]:
        """Yield RGB frames, `(HEIGHT, WIDTH, 3)`. Each episode ends with one second of its result."""
        dashboard = Dashboard(self._get_choice_names())
        observations, infos, dones = self._envs.reset(), None, None
        for episode_number in range(1, self.episode_count + 1):
            dashboard.start_episode()
            game_frame, info = self._render_game()[-1], dict[str, Any]()
            while "episode" not in info:
                actions, masks = select_greedy_actions(self._model, self._envs, observations, infos, dones)
                decision = self._describe_decision(observations, actions, masks)
                dashboard.draw_decision(decision, _format_status(episode_number, info))
                observations, _, dones, infos = self._envs.step(actions)
                if "episode" not in (info := infos[0]):  # otherwise the env has already been reset
                    for game_frame in self._render_game():
                        yield dashboard.compose_frame(game_frame)
            self.episodes.append(Episode.from_info(info))
            yield from [dashboard.compose_frame(game_frame, _format_outcome(self.episodes[-1]))] * round(self.fps)

    def close(self) -> None:
        self._envs.close()

    def _render_game(self) -> list[np.ndarray]:
        frames = self._game.render_tics() if isinstance(self._game, DoomEnv) else [self._game.render()]
        if frames[0] is None:
            raise ValueError(f'{self._game} returned no frame for render_mode="rgb_array"')
        return frames

    def _describe_decision(self, observations: Any, actions: np.ndarray, masks: np.ndarray | None) -> Decision:
        values, advantages = self._model.compute_value_and_advantages(observations)
        output_layout = self._model.action_layout
        selected_advantage = float(advantages[0, output_layout.encode_actions(actions)[0]].sum())
        if output_layout.is_joint:  # one row per choice, with the advantage of its best valid combination
            mask_tensor = None if masks is None else th.from_numpy(masks)
            advantages = output_layout.compute_choice_values(th.from_numpy(advantages), mask_tensor).numpy()
        elif masks is not None:
            advantages = np.where(masks, advantages, -np.inf)
        selected_indices = self._layout.encode_actions(actions)[0].tolist()
        decision = Decision(float(values[0]), advantages[0], selected_indices, selected_advantage)
        if self._image_space is not None:
            image = observations if self._image_key is None else observations[self._image_key]
            decision.input_frames = self._split_frames(image)
            if self._show_saliency:
                decision.saliency_maps = compute_saliency_maps(self._model, observations, actions, self._image_key)
        return decision

    def _split_frames(self, image: np.ndarray) -> np.ndarray:
        """Convert a batch of one image to `(frame_count, height, width)` or `(frame_count, height, width, 3)`."""
        assert self._image_space is not None
        channels = maybe_transpose(image, self._image_space)[0]
        if isinstance(self._game, DoomEnv):
            is_rgb = self._game.metadata["signature"].get("screen") == "rgb"
        else:
            is_rgb = image.shape[-1] == 3
        if is_rgb and len(channels) % 3 == 0:
            return np.moveaxis(channels.reshape(-1, 3, *channels.shape[1:]), 1, -1)
        return channels

    def _get_choice_names(self) -> list[str]:
        """Return one name for each entry of `q_values`: the env's own, unless a wrapper changed the action space."""
        space: Any = self._model.action_space
        if hasattr(self._game, "get_action_meanings") and self._game.action_space == space:
            names = np.hstack(self._game.get_action_meanings()).tolist()  # a MultiDiscrete has a list per dimension
            if len(names) == self._layout.mask_size:
                return names
        if isinstance(space, spaces.Discrete):
            return [f"action {space.start + index}" for index in range(space.n)]
        starts = np.ravel(getattr(space, "start", np.zeros(space.shape, int)))
        return [
            f"action[{dimension}] = {start + index}"
            for dimension, (start, count) in enumerate(zip(starts, self._layout.choice_counts, strict=True))
            for index in range(count)
        ]


def _format_status(episode_number: int, info: dict[str, Any]) -> str:
    counters = [f"{name} {info[name]:,.0f}" for name in ("score", "kills") if isinstance(info.get(name), int | float)]
    return "      ".join([f"Episode {episode_number}", *counters])


def _format_outcome(episode: Episode) -> str:
    prefix = {True: "Success: ", False: "Failure: ", None: ""}[episode.is_success]
    return f"{'Step limit: ' if episode.reached_step_limit else prefix}score {episode.score:,.0f}"
