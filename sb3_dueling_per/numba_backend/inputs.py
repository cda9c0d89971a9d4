"""Converts observations to the first layer's input, as the normalizer and SB3's `preprocess_obs` do."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space

from sb3_dueling_per.jit import compile_kernel
from sb3_dueling_per.normalization import INVERSE_STD, MEAN, OBSERVATION_LIMIT, ObservationNormalizer
from sb3_dueling_per.numba_backend.kernels import standardize_rows

type Encoder = Callable[[Any], np.ndarray]  # returns a new `(batch_size, feature_count)` array of float32


def is_one_hot(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Discrete | spaces.MultiDiscrete)


def make_encoder(
    space: spaces.Space, normalizer: ObservationNormalizer | None, normalize_images: bool, key: str | None = None
) -> Encoder:
    """The encoder of the flattened features of `space`, which is the entry `key` of a `Dict` if that is given."""
    if isinstance(space, spaces.Dict):
        encoders = {name: make_encoder(part, normalizer, normalize_images, name) for name, part in space.items()}
        return lambda observations: np.concatenate([encode(observations[k]) for k, encode in encoders.items()], axis=1)
    if is_one_hot(space):
        encode_indices, size = make_index_encoder(space), spaces.flatdim(space)
        return lambda observations: _expand_one_hot(encode_indices(observations), size)
    size = math.prod(space.shape or ())
    if normalizer is not None and (statistics := normalizer.get_statistics(key)) is not None:
        mean, inverse_std = statistics.numpy()[MEAN], statistics.numpy()[INVERSE_STD]
        return lambda observations: _normalize_features(
            _copy_floats(observations, size), mean, inverse_std, OBSERVATION_LIMIT
        )
    if normalize_images and is_image_space(space):
        return lambda observations: np.divide(observations.reshape(-1, size), 255, dtype=np.float32, order="C")
    return partial(_copy_floats, size=size)


def make_index_encoder(space: Any) -> Encoder:
    """The encoder of the indices at which the one-hot encoding of `space` is 1."""
    offsets = np.cumsum([0, *([space.n] if isinstance(space, spaces.Discrete) else space.nvec)], dtype=np.int64)
    return lambda observations: _offset_indices(_copy_floats(observations, len(offsets) - 1), offsets)


def make_standardizing_encoder(space: spaces.Space, normalize_images: bool, eps: float) -> Encoder:
    """The encoder of an image and a layer normalization. That layer undoes any scale, so it can read the bytes."""
    size, eps = math.prod(space.shape or ()), eps * (255**2 if normalize_images else 1)

    def encode_images(observations: np.ndarray) -> np.ndarray:
        if observations.dtype == np.uint8:
            return standardize_rows(np.require(observations, requirements=("C", "W")).reshape(-1, size), eps)[0]
        return standardize_rows(_copy_floats(observations, size), eps)[0]

    return encode_images


def _copy_floats(observations: np.ndarray, size: int) -> np.ndarray:
    return observations.astype(np.float32, order="C").reshape(-1, size)


@compile_kernel
def _normalize_features(x: np.ndarray, mean: np.ndarray, inverse_std: np.ndarray, limit: float) -> np.ndarray:
    for i in range(len(x)):
        for j in range(len(mean)):
            value = (x[i, j] - mean[j]) * inverse_std[j]
            x[i, j] = limit if value > limit else -limit if value < -limit else value
    return x


@compile_kernel
def _offset_indices(x: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    for i in range(len(x)):
        for j in range(x.shape[1]):
            if not 0 <= x[i, j] < offsets[j + 1] - offsets[j]:
                raise ValueError("An observation is outside its Discrete or MultiDiscrete space")
            x[i, j] += offsets[j]
    return x


@compile_kernel
def _expand_one_hot(indices: np.ndarray, size: int) -> np.ndarray:
    y = np.zeros((len(indices), size), np.float32)
    for i in range(len(indices)):
        for j in range(indices.shape[1]):
            y[i, int(indices[i, j])] = 1
    return y
