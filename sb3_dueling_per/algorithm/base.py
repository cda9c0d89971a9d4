"""The constructor and the SB3 overrides that both algorithms share."""

import io
import math
import warnings
from collections.abc import Callable, Iterable
from copy import copy
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.save_util import load_from_pkl
from stable_baselines3.common.type_aliases import (
    GymEnv,
    MaybeCallback,
    RolloutReturn,
    Schedule,
    TrainFreq,
    TrainFrequencyUnit,
)
from stable_baselines3.common.utils import FloatSchedule, LinearSchedule, configure_logger
from stable_baselines3.common.vec_env import VecEnv

from sb3_dueling_per import checkpoint
from sb3_dueling_per.actions import ActionLayout
from sb3_dueling_per.algorithm import acting, buffers, statistics, validation
from sb3_dueling_per.algorithm.defaults import apply_defaults, build_policy_kwargs, is_faster_on_cpu
from sb3_dueling_per.algorithm.exploration import ExplorationClock, ExplorationNoise
from sb3_dueling_per.algorithm.migration import migrate_model
from sb3_dueling_per.algorithm.rollout import TrainingEnv
from sb3_dueling_per.algorithm.schedules import PortableSchedule, WarmRestartSchedule, holds_code
from sb3_dueling_per.algorithm.signature import check_env_signature, get_env_metadata, read_env_signature
from sb3_dueling_per.learners.selection import Backend, LearnerSelection
from sb3_dueling_per.learners.torch_learner import Networks, TrainingMetrics
from sb3_dueling_per.losses import LossOutput
from sb3_dueling_per.overrides import is_overridden
from sb3_dueling_per.q_networks import MISSING_MASKS
from sb3_dueling_per.replay.buffer import OFF_POLICY, Observations, PrioritizedReplayBuffer, PrioritizedSamples

if TYPE_CHECKING:
    _Upstream = DQN
else:
    _Upstream = object

DEFAULT_BETA = LinearSchedule(0.8, 1.0, 1.0)
MAX_REWOUND_PROGRESS = 0.5  # extending a run sets its schedules back at most to their midpoint
PRIORITY_CHECK_COUNT = 10  # calls of an overridden `train` after which unchanged priorities give a warning


class DuelingDoubleBase(_Upstream):
    """Precedes SB3's `DQN` or sb3-contrib's `QRDQN` in a class's bases."""

    _network_names: ClassVar[tuple[str, str]]  # of the online and the target network
    _upstream_class: ClassVar[type[BaseAlgorithm]]
    _default_compute_loss: ClassVar[Callable[..., LossOutput]]

    def __init__(
        self,
        policy: str | type[BasePolicy],
        env: GymEnv | str,
        learning_rate: float | Schedule | None = None,
        buffer_size: int = 100_000,
        learning_starts: int = 100,
        batch_size: int | None = None,
        tau: float = 1.0,
        gamma: float = 0.99,
        train_freq: int | tuple[int, str] | None = None,
        gradient_steps: int | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | None = None,
        target_update_interval: int | None = None,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | Literal["auto"] | None = "auto",
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = True,
        dueling: bool = True,
        noisy: bool = False,
        per_alpha: float = 0.3,
        per_beta: float | Schedule = DEFAULT_BETA,
        per_eps: float = 1e-3,
        final_n_steps: int | None = None,
        truncate_returns: bool | None = None,
        huber_delta: float | None = None,
        advantage_learning: float | None = None,
        exploration_temperature: float | Schedule | None = None,
        exploration_min_steps: int | None = None,
        exploration_max_repeat: int | None = None,
        normalize_observations: bool | None = None,
        normalize_rewards: bool | None = None,
        use_action_masks: bool = False,
        backend: Backend = "auto",
    ) -> None:
        """SB3's arguments keep their order and meaning. `None` selects the default for the kind of observation, or
        SB3's own if `double_q`, `dueling` and `per_alpha` are all off.

        :param train_freq: As in SB3. Without it and `gradient_steps`, the number of updates follows the transitions.
        :param target_update_interval: Transitions between target updates. The default is 1 if `tau` is below 1.
        :param max_grad_norm: `None` turns clipping off. `"auto"` is SB3's 10, or `None` for the quantile loss.
        :param device: `"auto"` is the CPU for a small MLP, and otherwise SB3's choice.
        :param double_q: Select the next action with the online network, and evaluate it with the target network.
        :param dueling: Split the network's output into a value and advantages.
        :param noisy: Explore with noisy layers too; `deterministic=True` turns their noise off.
        :param per_alpha: The exponent of the priorities; 0 is uniform replay.
        :param per_beta: The exponent of the importance weights: a number from 0 to 1, or a schedule.
        :param per_eps: Added to each absolute TD error, so that every transition can be sampled.
        :param final_n_steps: The length of the returns goes exponentially from `n_steps` to this, over the first
            20,000 steps. If you pass only `n_steps`, it is constant.
        :param huber_delta: The TD error above which the loss is linear; `math.inf` gives the squared loss.
        :param truncate_returns: End an n-step return before an action that was not greedy.
        :param advantage_learning: The fraction of an action's gap that is subtracted from its target; 0 is off.
        :param exploration_temperature: Sample actions from the softmax of Q over this number or schedule, in units of
            `return_scale`; 0 is off.
        :param exploration_min_steps: Epsilon decays over at least this many steps, and pauses halfway while the rewards
            are constant. If you pass only `exploration_fraction`, it is 0.
        :param exploration_max_repeat: In training, a random action repeats for up to this many steps; 1 is off.
        :param normalize_observations: Standardize the network's inputs with running statistics that the model saves.
        :param normalize_rewards: Measure TD errors in units of the returns' running scale, `return_scale`.
        :param use_action_masks: Take only valid actions, from `env.action_masks()` or `info["action_mask"]`.
        :param backend: What runs the updates. `"auto"` selects an accelerator only if it gives PyTorch's result.
        """
        upstream_init: Callable[..., None] = super().__init__
        upstream_init(
            self._resolve_policy_class(policy),
            env,
            learning_rate,
            buffer_size,
            learning_starts,
            batch_size or 32,  # sb3-contrib derives Adam's eps from it
            tau,
            gamma,
            train_freq,
            gradient_steps,
            replay_buffer_class,
            dict(replay_buffer_kwargs or {}),
            optimize_memory_usage,
            n_steps,
            target_update_interval,
            exploration_fraction,
            exploration_initial_eps,
            exploration_final_eps,
            max_grad_norm,
            stats_window_size,
            tensorboard_log,
            dict(policy_kwargs or {}),
            verbose,
            seed,
            device,
            _init_setup_model=False,
        )
        if double_q or dueling or per_alpha:  # sb3-contrib has added its optimizer, in place of the default here
            self.policy_kwargs = dict(policy_kwargs or {})
        self.double_q, self.dueling, self.noisy = double_q, dueling, noisy
        self.per_alpha, self.per_beta, self.per_eps = per_alpha, per_beta, per_eps
        self.use_action_masks, self.backend = use_action_masks, backend
        # `apply_defaults` replaces each None.
        self.batch_size: Any = batch_size
        self.truncate_returns: Any = truncate_returns
        self.final_n_steps: Any = final_n_steps
        self.huber_delta: Any = huber_delta
        self.exploration_min_steps: Any = exploration_min_steps
        self.exploration_max_repeat: Any = exploration_max_repeat
        self.advantage_learning: Any = advantage_learning
        self.exploration_temperature: Any = exploration_temperature
        self.normalize_observations: Any = normalize_observations
        self.normalize_rewards: Any = normalize_rewards
        self._default_policy_kwargs: dict[str, Any] | None = None
        self._default_n_steps: int | None = None
        self._transitions_per_update: int | None = None
        self._derived_update_frequency: list[int | None] = [None, None]

        self._selects_device = device == "auto"
        self.env_signature: dict[str, Any] = {}
        self.is_resuming = False  # if true, the next `learn` continues the counters and the schedules
        self.progress_source: Callable[[], float] | None = None  # the budget's remaining fraction, in place of steps'
        self._progress_factor: float | None = None
        self._call_fraction = 1.0  # the latest `learn` call's fraction of all steps
        self._exploration_clock = ExplorationClock()
        self._corrects_q_values = True
        self._env_action_factors: tuple[int, ...] | None = None
        self._pending_gradient_steps = 0
        self._priority_check_count = 0
        self._selection: LearnerSelection | None = None
        self._training_env: TrainingEnv | None = None
        self._is_off_policy: np.ndarray | None = None
        if _init_setup_model:
            if self.env is None:
                raise ValueError("A new model needs an env; only `load` works without one")
            self.env_signature = read_env_signature(self.env)
            factors = get_env_metadata(self.env).get("action_factors")
            if dueling and factors and math.prod(factors) == getattr(self.action_space, "n", None):
                self._env_action_factors = factors
            self._setup_model()
            if isinstance(self.replay_buffer, PrioritizedReplayBuffer):
                self.replay_buffer.check_memory()

    @property
    def active_backend(self) -> str:
        """What runs the updates now: `"torch"`, `"numba"` or `"cuda_graph"`."""
        return self._get_selection().backend

    @property
    def return_scale(self) -> th.Tensor | float:
        """The running scale of the returns, in the env's reward units; 1 without `normalize_rewards`."""
        scaler = getattr(getattr(self, self._network_names[0]), "return_scaler", None)
        return 1.0 if scaler is None else scaler.scale

    def compute_loss(self, batch: PrioritizedSamples) -> LossOutput:
        raise NotImplementedError

    def predict(
        self,
        observation: Observations,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As SB3's, except that each observation of a batch explores independently.

        :param observation: One observation, or a batch of `n`.
        :param deterministic: Return the greedy action.
        :param action_masks: True for each valid choice: `(mask_size,)` or `(n, mask_size)`. A model with
            `use_action_masks=True` requires it.
        """
        actions, _, state = self._select_actions(observation, state, episode_start, deterministic, action_masks)
        return actions, state

    def q_values(self, observation: Observations, action_masks: np.ndarray | None = None) -> np.ndarray:
        """Each action's estimated value, in the env's reward units and without noise.

        With `MultiDiscrete` or `MultiBinary` actions, each choice of each dimension has the value of the best action
        that includes it.

        :param observation: One observation, or a batch of `n`.
        :param action_masks: As for `predict`. Invalid actions get `-inf`.
        :return: `(mask_size,)` or `(n, mask_size)`; `mask_size` is the number of actions of a `Discrete` space.
        """
        learner = self._get_selection(is_acting=True).learner
        observations, is_batch = acting.batch_observations(self.policy, observation)
        outputs = learner.compute_q_values(observations, use_noise=False)
        masks = acting.batch_masks(action_masks, self.action_layout, len(outputs))
        q_values = acting.estimate_q_values(learner.networks.acting, outputs, masks)
        return q_values if is_batch else q_values[0]

    def compute_value_and_advantages(self, observation: Observations) -> tuple[np.ndarray, np.ndarray]:
        """The two streams of the dueling head, in the env's reward units. The advantages average 0.

        :param observation: One observation, or a batch of `n`.
        :return: V(s), `()` or `(n,)`, and A(s, ·) for each of the network's outputs, `(k,)` or `(n, k)`.
        """
        observations, is_batch = acting.batch_observations(self.policy, observation)
        outputs = self._get_selection(is_acting=True).learner.compute_q_values(observations, use_noise=False)
        value, advantages = acting.split_streams(outputs, self.action_layout)
        return (value, advantages) if is_batch else (value[0], advantages[0])

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str | None = None,
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        """As SB3's. The first call after `load_checkpoint` resumes the run, for `total_timesteps` more steps."""
        try:
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name or type(self).__name__, progress_bar
            )
            callback.on_training_start(locals(), globals())
            while self.num_timesteps < total_timesteps:  # SB3's loop, but `_schedule_updates` calls `train`
                assert self.env is not None
                rollout = self.collect_rollouts(
                    self.env,
                    train_freq=self.train_freq,
                    action_noise=self.action_noise,
                    callback=callback,
                    learning_starts=self.learning_starts,
                    replay_buffer=self.replay_buffer,
                    log_interval=log_interval,
                )
                if not rollout.continue_training:
                    break
                if self.num_timesteps > self.learning_starts:
                    self._schedule_updates(
                        self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
                    )
        except BaseException:
            self._last_obs = None  # the env may have stopped inside a step
            raise
        finally:
            if self._training_env is not None:
                self._training_env.overlap_callback = None
        # `exploration_min_steps` is for training: `predict` should not explore more after a short run.
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        callback.on_training_end()
        return self

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Run `gradient_steps` updates on batches of `batch_size` transitions, and log their means.

        SB3 updates the target network as the env steps. Before the first step, this method does, as often per update.
        """
        assert self.replay_buffer is not None
        if gradient_steps <= 0:
            return
        if not hasattr(self, "_logger"):  # `learn` has not run yet
            self._logger = configure_logger(self.verbose, self.tensorboard_log, type(self).__name__)
        learner = self._get_selection().learner
        self._update_learning_rate(self.policy.optimizer)
        buffers.update_buffer_settings(self)
        if self._n_updates == 0:
            statistics.fit_to_buffer(learner.networks.online, self.replay_buffer, self._vec_normalize_env)
        metrics = []
        for _ in range(gradient_steps):
            metrics.append(learner.run_update(self.replay_buffer, batch_size))
            self._n_updates += 1
            if self.num_timesteps == 0 and self._n_updates % self._get_offline_target_interval() == 0:
                learner.update_target_network(self.tau)
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        for name, column in zip(TrainingMetrics._fields, zip(*metrics, strict=True), strict=True):
            if values := [value for value in column if not math.isnan(value)]:
                self.logger.record(f"train/{name}", sum(values) / len(values))

    def add_demonstrations(self, episodes: Iterable[Any]) -> None:
        """Add recorded episodes to the replay buffer. `train` then works before any env step.

        :param episodes: A Minari dataset, or mappings with its fields. An episode of `T` steps has `observations`,
            `(T + 1, ...)`; `actions`, `rewards` and `terminations`, `(T, ...)`; and, for a model with
            `use_action_masks=True`, `action_masks`, `(T + 1, mask_size)`.
        """
        buffers.add_episodes(self, self._get_selection().learner.networks.online, episodes)

    def dump_logs(self) -> None:
        if self.normalize_rewards:
            self.logger.record("train/return_scale", float(self.return_scale))
        super().dump_logs()

    def collect_rollouts(self, env: VecEnv, *args: Any, **kwargs: Any) -> RolloutReturn:
        return super().collect_rollouts(self._get_training_env(env), *args, **kwargs)

    def set_env(self, env: GymEnv, force_reset: bool = True) -> None:
        env = self._wrap_env(env, self.verbose)
        check_env_signature(self.env_signature, read_env_signature(env))
        super().set_env(env, force_reset)

    def save(
        self,
        path: str | Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As SB3's. A schedule that is a Python function is also saved as a table, for other Python versions."""
        saved = copy(self)
        for name in ("learning_rate", "per_beta", "exploration_temperature"):
            if holds_code(schedule := getattr(self, name)):
                setattr(saved, name, PortableSchedule(schedule))
        super(DuelingDoubleBase, saved).save(path, exclude, include)

    def save_checkpoint(self, checkpoint_directory: str | Path) -> None:
        """Atomically write the model, optimizer, replay buffer and RNG states to `checkpoint.zip` in a directory."""
        checkpoint.write_checkpoint(self, Path(checkpoint_directory))

    @classmethod
    def load_checkpoint(
        cls, checkpoint_directory: str | Path, env: GymEnv | str, device: th.device | str = "auto"
    ) -> Self:
        """Load the checkpoint in a directory that you trust. Episodes restart; all else resumes."""
        with checkpoint.open_checkpoint(Path(checkpoint_directory)) as archive:
            model = cls.load(io.BytesIO(archive.read("model.zip")), maybe_make_env(env, 0), device)
            model.replay_buffer = buffers.adapt_loaded_buffer(model, checkpoint.read_replay_buffer(archive))
            checkpoint.restore_state(model, archive)
        model.is_resuming = True
        return model

    def load_replay_buffer(self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """As SB3's. The transitions of one of SB3's plain buffers are copied into a prioritized buffer."""
        self.replay_buffer = buffers.adapt_loaded_buffer(self, load_from_pkl(path, self.verbose), truncate_last_traj)

    @classmethod
    def _resolve_policy_class(cls, policy: Any) -> Any:
        """Replace one of SB3's own policy classes with the subclass in this package."""
        aliases = {upstream: cls.policy_aliases[name] for name, upstream in cls._upstream_class.policy_aliases.items()}
        return aliases.get(policy, policy)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if type(getattr(env, "observation_space", None)).__module__.startswith("gymnasium."):  # SB3 converts Gym's
            validation.check_observation_space(env.observation_space)
        return BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        """`load` calls this too, after it has copied the saved attributes."""
        migrate_model(self)
        if self.env is not None:
            check_env_signature(self.env_signature, read_env_signature(self.env))
        self.replay_buffer_class = self.replay_buffer_class or PrioritizedReplayBuffer
        is_prioritized = issubclass(self.replay_buffer_class, PrioritizedReplayBuffer)
        if is_prioritized:
            buffers.move_kwargs_to_settings(self)
        apply_defaults(self, self._upstream_class)
        validation.check_settings(self)
        self.action_layout = ActionLayout(self.action_space, joint=False)  # rejects other spaces
        if self._selects_device and self.device.type != "cpu" and is_faster_on_cpu(self):
            self.device = th.device("cpu")
            if self.verbose >= 1:
                print("Using cpu device instead: it is faster for a network this small")
        self._beta_schedule = FloatSchedule(self.per_beta)
        self._temperature_schedule = FloatSchedule(self.exploration_temperature)
        saved_settings = self.policy_kwargs, self.replay_buffer_kwargs, self.n_steps
        self.policy_kwargs = build_policy_kwargs(self)
        if is_prioritized:
            self.replay_buffer_kwargs = buffers.build_buffer_kwargs(self)
            self.n_steps = 1  # SB3 would warn that it is ignored
        try:
            super()._setup_model()
        finally:
            self.policy_kwargs, self.replay_buffer_kwargs, self.n_steps = saved_settings
        self._reset_episode_state()
        self._get_selection()  # raises if `backend` cannot run

    def _create_aliases(self) -> None:
        super()._create_aliases()
        self._aliased_policy = self.policy
        self.action_layout = getattr(getattr(self, self._network_names[0]), "action_layout", self.action_layout)

    def _get_selection(self, is_acting: bool = False) -> LearnerSelection:
        online_name, target_name = self._network_names
        if self.policy is not self._aliased_policy:
            self._create_aliases()
        networks = Networks(getattr(self, online_name), getattr(self, target_name), getattr(self.policy, online_name))
        has_custom_loss = is_overridden(self.compute_loss, type(self)._default_compute_loss)
        conditions = (networks, self.backend, has_custom_loss, self.batch_size)
        if (previous := self._selection) is not None and previous.is_current(*conditions, is_acting=is_acting):
            return previous
        selection = self._selection = LearnerSelection(self, *conditions)
        if self.verbose >= 1 and (previous is None or previous.reason != selection.reason):
            print(f"Using the {selection.backend} backend: {selection.reason}")
        return selection

    def _select_actions(
        self,
        observation: Observations,
        state: Any,
        episode_start: Any,
        deterministic: bool,
        action_masks: Any,
        uniform_samples: np.ndarray | None = None,
    ) -> tuple[np.ndarray, np.ndarray, Any]:
        """The actions, whether each is not greedy, and the policy's state."""
        if self.use_action_masks and action_masks is None:
            raise ValueError(MISSING_MASKS)
        learner, layout, temperature = self._get_selection(is_acting=True).learner, self.action_layout, 0.0
        if acting.has_custom_prediction(self.policy, learner.networks.acting):
            if action_masks is not None:
                raise ValueError("action_masks cannot apply to a policy that overrides predict or _predict")
            outputs, is_batch, state = acting.run_policy(
                self.policy, layout, observation, state, episode_start, deterministic
            )
        else:
            observations, is_batch = acting.batch_observations(self.policy, observation)
            outputs = learner.compute_q_values(observations, use_noise=not deterministic)
            if not deterministic and (temperature := self._temperature_schedule(self._current_progress_remaining)):
                temperature *= float(self.return_scale)
        is_checked = self._training_env is not None and action_masks is self._training_env.action_masks
        masks = action_masks if is_checked else acting.batch_masks(action_masks, layout, len(outputs))
        epsilon = None if deterministic else self.exploration_rate
        actions, is_off_policy = acting.select_actions(outputs, masks, layout, epsilon, temperature, uniform_samples)
        return actions if is_batch else actions.reshape(actions.shape[1:]), is_off_policy, state

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        masks = None
        if self.use_action_masks:
            assert self._training_env is not None
            if not self._training_env.is_contiguous:  # the masks are out of date
                self._reset_episode_state()
                self._last_obs = self._training_env.reset()  # type: ignore[assignment]
                if self._vec_normalize_env is not None:
                    self._last_original_obs = self._vec_normalize_env.get_original_obs()
            masks = self._training_env.action_masks
        observations: Any = self._last_obs
        self._is_off_policy = None
        if self.num_timesteps < learning_starts:
            if buffers.is_n_steps_annealed(self):  # a constant `n_steps` spans the warm-up, as in SB3
                self._is_off_policy = np.ones(n_envs, bool)
            if masks is None:
                return super()._sample_action(learning_starts, action_noise, n_envs)
            outputs = np.zeros((n_envs, self.action_layout.output_size), np.float32)
            actions, _ = acting.select_actions(outputs, masks, self.action_layout, epsilon=1.0, temperature=0.0)
        elif is_overridden(self.predict, DuelingDoubleBase._default_predict):
            kwargs: dict[str, Any] = {} if masks is None else {"action_masks": masks}
            actions, _ = self.predict(observations, deterministic=False, **kwargs)
            if self.truncate_returns:
                greedy_actions = self._select_actions(observations, None, None, True, masks)[0]
                self._is_off_policy = (actions != greedy_actions).reshape(n_envs, -1).any(axis=1)
        else:
            assert self._last_episode_starts is not None
            samples = self._exploration_noise.sample_uniforms(self.exploration_rate, self._last_episode_starts)
            actions, self._is_off_policy, _ = self._select_actions(observations, None, None, False, masks, samples)
        return actions, actions

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        assert self.env is not None, "You must set the environment before calling learn()"
        validation.check_replay_buffer(self.replay_buffer, self)
        is_resuming, self.is_resuming = self.is_resuming, False
        reset_num_timesteps = reset_num_timesteps and not is_resuming
        if reset_num_timesteps:
            self._current_progress_remaining, self._pending_gradient_steps = 1.0, 0
            self._exploration_clock.paused_steps = 0
        env, training_env = self.env, self._get_training_env(self.env)
        is_prioritized, optimize_memory_usage = (
            isinstance(self.replay_buffer, PrioritizedReplayBuffer),
            self.optimize_memory_usage,
        )
        self.optimize_memory_usage &= not is_prioritized  # SB3 would mark the last transition as terminal
        if reset_num_timesteps or self._last_obs is None:
            self._reset_episode_state()
        self.env = training_env  # for SB3's call of `reset`
        try:
            total_timesteps, _ = super()._setup_learn(total_timesteps, None, reset_num_timesteps, tb_log_name, False)
        finally:
            self.env, self.optimize_memory_usage = env, optimize_memory_usage
        self._progress_factor = None
        remaining = self._get_remaining_budget()
        if not is_resuming and remaining > 0:
            self._call_fraction = remaining
            if isinstance(self.learning_rate, WarmRestartSchedule):
                self.learning_rate.call_fraction = remaining
        if is_resuming and remaining > 0:
            self._progress_factor = (
                max(self._current_progress_remaining, min(remaining, MAX_REWOUND_PROGRESS)) / remaining
            )
        training_env.overlap_callback = self._run_pending_updates if self._can_overlap(training_env) else None
        return total_timesteps, self._init_callback(callback, progress_bar)

    def _reset_episode_state(self) -> None:
        self._statistics_tracker = statistics.StatisticsTracker(self.n_envs)
        noise_shape = (self.n_envs, len(self.action_layout.branch_offsets))
        self._exploration_noise = ExplorationNoise(noise_shape, self.exploration_max_repeat)
        self._last_episode_starts = np.ones(self.n_envs, bool)
        if isinstance(self.replay_buffer, PrioritizedReplayBuffer):
            self.replay_buffer.cut()

    def _get_training_env(self, env: VecEnv) -> TrainingEnv:
        if self._training_env is None or self._training_env.venv is not env:
            self._training_env = TrainingEnv(env, self.action_layout if self.use_action_masks else None)
        return self._training_env

    def _can_overlap(self, env: TrainingEnv) -> bool:
        """Whether no code that may call the env would run between `step_async` and `step_wait`, as HER's does."""
        assert self.replay_buffer is not None
        has_custom_loop = is_overridden(self.train, DuelingDoubleBase._default_train) or is_overridden(
            self.collect_rollouts, DuelingDoubleBase._default_collect_rollouts
        )
        has_custom_sampling = is_overridden(
            self.replay_buffer.sample, PrioritizedReplayBuffer.sample, ReplayBuffer.sample
        )
        return env.supports_overlap and not has_custom_loop and not has_custom_sampling

    def _is_overlapping(self) -> bool:
        return self._training_env is not None and self._training_env.overlap_callback is not None

    def _schedule_updates(self, gradient_steps: int) -> None:
        """With overlap, the call to `train` is deferred to the next env step, if there is one."""
        self._pending_gradient_steps += gradient_steps
        if not self._is_overlapping() or self.num_timesteps >= self._total_timesteps:
            self._run_pending_updates()

    def _run_pending_updates(self) -> None:
        gradient_steps, self._pending_gradient_steps = self._pending_gradient_steps, 0
        if gradient_steps <= 0 or buffers.is_warming_up(self):
            return
        if is_overridden(self.train, DuelingDoubleBase._default_train):
            self._run_custom_train(gradient_steps)
        else:
            self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)

    def _run_custom_train(self, gradient_steps: int) -> None:
        buffers.update_buffer_settings(self)
        buffer: Any = self.replay_buffer
        is_checked = self._priority_check_count < PRIORITY_CHECK_COUNT and self.per_alpha > 0
        priorities = buffer.priorities if is_checked and isinstance(buffer, PrioritizedReplayBuffer) else None
        self.train(batch_size=self.batch_size, gradient_steps=gradient_steps)
        if priorities is None:
            return
        self._priority_check_count += 1
        if not np.array_equal(priorities, buffer.priorities):
            self._priority_check_count = PRIORITY_CHECK_COUNT
        elif self._priority_check_count == PRIORITY_CHECK_COUNT or self.num_timesteps >= self._total_timesteps:
            warnings.warn(
                f"{type(self).__name__}.train does not update the priorities, so replay is uniform. Override "
                f"compute_loss instead, or call replay_buffer.update_priorities(batch.indices, td_errors)",
                stacklevel=2,
            )

    def _get_offline_target_interval(self) -> int:
        """`target_update_interval`, in updates."""
        assert isinstance(self.train_freq, TrainFreq)
        is_stepwise = self.train_freq.unit == TrainFrequencyUnit.STEP and self.gradient_steps > 0
        updates_per_transition = self.gradient_steps / (self.train_freq.frequency * self.n_envs) if is_stepwise else 1
        return max(round(self.target_update_interval * updates_per_transition), 1)

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: Observations,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        if self._training_env is not None:
            infos = self._training_env.prepare_infos(infos)
        if self.truncate_returns and self._is_off_policy is not None:
            flags = self._is_off_policy.tolist()
            infos = [info | {OFF_POLICY: True} if flag else info for info, flag in zip(infos, flags, strict=True)]
        observations, self._last_episode_starts = self._last_obs, np.asarray(dones, bool)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        self._exploration_clock.count_signals(reward, dones, infos)
        network = getattr(self, self._network_names[0])
        # A new return scale multiplies every Q-value, and late in a call too little training remains to correct that.
        hold_scale = self._current_progress_remaining < self._call_fraction / 2
        self._statistics_tracker.add_step(network, observations, reward, dones, infos, self.gamma, hold_scale)

    def _on_step(self) -> None:
        """As SB3's, with a faster target update."""
        self._n_calls += 1
        if self._n_calls % max(self.target_update_interval // self.n_envs, 1) == 0:
            self._get_selection().learner.update_target_network(self.tau)
        self.exploration_rate = self.exploration_schedule(self._current_progress_remaining)
        if self.exploration_min_steps:
            progress = self._exploration_clock.advance_progress(self.num_timesteps, self.exploration_min_steps)
            if progress < 1:
                start, end = self.exploration_initial_eps, self.exploration_final_eps
                self.exploration_rate = max(self.exploration_rate, start + (end - start) * progress)
        self.logger.record("rollout/exploration_rate", self.exploration_rate)

    def _get_remaining_budget(self) -> float:
        if self.progress_source is not None:
            return self.progress_source()
        return 1 - self.num_timesteps / self._total_timesteps if self._total_timesteps else 0.0

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        """After a resume, the rest of each schedule is spread over the remaining budget."""
        remaining = 1 - num_timesteps / total_timesteps if self.progress_source is None else self.progress_source()
        self._current_progress_remaining = max(remaining * (self._progress_factor or 1), 0.0)

    def _excluded_save_params(self) -> list[str]:
        derived = ["lr_schedule", "exploration_schedule", "_beta_schedule", "_temperature_schedule", "action_layout"]
        derived += ["_selection", "_aliased_policy", "batch_norm_stats", "batch_norm_stats_target", "backend"]
        transient = ["progress_source", "is_resuming", "_progress_factor", "_selects_device", "_priority_check_count"]
        transient += ["_training_env", "_is_off_policy", "_statistics_tracker", "_exploration_noise"]
        return [*super()._excluded_save_params(), *derived, *transient]

    _default_predict, _default_train, _default_collect_rollouts = predict, train, collect_rollouts
