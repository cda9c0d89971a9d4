"""Draws the game next to the network's input, value and advantages."""

from collections import deque
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

WIDTH, HEIGHT = 1120, 720
GAME_SIZE = (640, 480)
PANEL_LEFT, PANEL_RIGHT = 672, WIDTH - 24
BACKGROUND_COLOR, LINE_COLOR, LABEL_COLOR, TEXT_COLOR = "#11151c", "#2b3340", "#8b96a8", "#eef1f6"
VALUE_COLOR, SELECTED_COLOR, BAR_COLOR = "#4cc2ff", "#ffb02e", "#5b6980"
MAX_ACTION_ROWS = 30  # with more actions, those with the highest advantages are shown
MAX_HISTORY_STEPS = 300

_ABBREVIATIONS = {"MOVE_": "", "TURN_": "turn ", "ATTACK": "fire", "NOOP": "wait", "+": " + ", "_": " "}


@dataclass
class Decision:
    """The network's input and outputs at one step.

    :param value: V(s).
    :param advantages: One per entry of `q_values`, `(mask_size,)`. An invalid action has `-inf`.
    :param selected_indices: The entry that was selected in each dimension of the action space.
    :param selected_advantage: A(s, a) of the selected action.
    :param input_frames: `(frame_count, height, width)` or `(frame_count, height, width, 3)`, oldest first.
    :param saliency_maps: For the value and for the advantage, each `(height, width)` and from 0 to 1.
    """

    value: float
    advantages: np.ndarray
    selected_indices: list[int]
    selected_advantage: float
    input_frames: np.ndarray | None = None
    saliency_maps: list[np.ndarray] = field(default_factory=list)


class Dashboard:
    """Composes frames of `(HEIGHT, WIDTH, 3)`. `action_names` has one name per entry of `Decision.advantages`."""

    def __init__(self, action_names: list[str]) -> None:
        self._action_names = [_abbreviate_name(name) for name in action_names]
        self._values: deque[float] = deque(maxlen=MAX_HISTORY_STEPS)
        self._advantage_scale = 1e-6  # the advantage whose bar has the maximum length
        self._canvas = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND_COLOR)
        self._draw = ImageDraw.Draw(self._canvas)

    def start_episode(self) -> None:
        """Clear the history of the value."""
        self._values.clear()

    def draw_decision(self, decision: Decision, status: str) -> None:
        """Redraw everything except the game, with `status` as the bottom line."""
        self._draw.rectangle((0, 0, WIDTH, HEIGHT), BACKGROUND_COLOR)
        self._values.append(decision.value)
        self._draw_values()
        self._draw_advantages(decision)
        if decision.input_frames is not None:
            self._draw_input_frames(decision.input_frames, decision.saliency_maps)
        self._draw_text(12, HEIGHT - 24, status, 18, TEXT_COLOR)

    def compose_frame(self, game_frame: np.ndarray, banner: str = "") -> np.ndarray:
        """Return the dashboard with the RGB `game_frame`, and with `banner` drawn across it."""
        self._canvas.paste(ImageOps.pad(Image.fromarray(game_frame), GAME_SIZE, color=BACKGROUND_COLOR))
        if banner:
            self._draw.rectangle((0, 208, GAME_SIZE[0] - 1, 272), BACKGROUND_COLOR)
            self._draw_text(GAME_SIZE[0] / 2, 240, banner, 30, SELECTED_COLOR, "mm")
        return np.asarray(self._canvas)

    def _draw_input_frames(self, frames: np.ndarray, saliency_maps: list[np.ndarray]) -> None:
        panels = [("Network input: oldest frame", frames[0]), ("newest frame", frames[-1])]
        if len(frames) == 1:
            panels = [("Network input", frames[0])]
        if saliency_maps:
            panels = [("Saliency of the value", frames[-1]), ("Saliency of the advantage", frames[-1])]
        for index, (title, frame) in enumerate(panels):
            image = Image.fromarray(frame).point(lambda level: int(255 * (level / 255) ** 0.6)).convert("RGB")
            image = ImageOps.contain(image, (304, 144), Image.Resampling.NEAREST)
            color = (VALUE_COLOR, SELECTED_COLOR)[index] if saliency_maps else LABEL_COLOR
            if saliency_maps:
                opacity = Image.fromarray((saliency_maps[index] ** 2 * 240).astype(np.uint8))
                image.paste(color, mask=opacity.resize(image.size))
            self._draw_text(12 + 316 * index, 506, title, 16, color)
            self._canvas.paste(image, (12 + 316 * index, 524))

    def _draw_values(self) -> None:
        top, bottom, left = 52, 160, PANEL_LEFT + 44
        self._draw_text(PANEL_LEFT, 26, "Value V(s) over time", 18, TEXT_COLOR)
        self._draw_text(PANEL_RIGHT, 26, f"{self._values[-1]:.2f}", 18, VALUE_COLOR, "rm")
        low, high = min(0, *self._values), max(1e-6, *self._values)
        for y, level in ((top, high), (bottom, low)):
            self._draw.line((left, y, PANEL_RIGHT, y), LINE_COLOR)
            self._draw_text(left - 8, y, f"{level:.1f}", 13, LABEL_COLOR, "rm")
        x_scale, y_scale = (PANEL_RIGHT - left) / max(len(self._values), 64), (bottom - top) / (high - low)
        points = [(left + step * x_scale, bottom - (value - low) * y_scale) for step, value in enumerate(self._values)]
        self._draw.line(points, VALUE_COLOR, width=3, joint="curve")
        self._draw.circle(points[-1], 5, VALUE_COLOR)

    def _draw_advantages(self, decision: Decision) -> None:
        advantages = decision.advantages
        self._draw_text(PANEL_LEFT, 196, "Advantage A(s, a)", 18, TEXT_COLOR)
        self._draw_text(PANEL_RIGHT, 196, f"selected {decision.selected_advantage:+.2f}", 18, SELECTED_COLOR, "rm")
        is_selected = np.isin(np.arange(len(advantages)), decision.selected_indices)
        indices = np.sort(np.lexsort((-advantages, ~is_selected))[:MAX_ACTION_ROWS])
        max_magnitude = np.abs(advantages[indices]).max(initial=1e-6, where=np.isfinite(advantages[indices]))
        self._advantage_scale = max(0.95 * self._advantage_scale, float(max_magnitude))
        row_height, max_length = min(486 / len(indices), 36), 120
        zero_x = PANEL_RIGHT - max_length
        self._draw.line((zero_x, 218, zero_x, 222 + row_height * len(indices)), LINE_COLOR)
        for row, index in enumerate(indices):
            y, is_valid = 220 + row_height * (row + 0.5), np.isfinite(advantages[index])
            color = SELECTED_COLOR if is_selected[index] else LABEL_COLOR if is_valid else LINE_COLOR
            self._draw_text(zero_x - max_length - 10, y, self._action_names[index], 13, color, "rm")
            if is_valid:
                start, end = sorted((zero_x, zero_x + max_length * advantages[index] / self._advantage_scale))
                box = (start, y - 0.32 * row_height, end, y + 0.32 * row_height)
                self._draw.rectangle(box, SELECTED_COLOR if is_selected[index] else BAR_COLOR)

    def _draw_text(self, x: float, y: float, text: str, size: int, color: str, anchor: str = "lm") -> None:
        self._draw.text((x, y), text, color, _load_font(size), anchor)


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)


def _abbreviate_name(name: str) -> str:
    for text, abbreviation in _ABBREVIATIONS.items():
        name = name.replace(text, abbreviation)
    return name.lower()
