import json
import shutil
from contextlib import closing
from html.parser import HTMLParser
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import psutil
import pytest
import torch as th
from PIL import Image

from sb3_dueling_per import DuelingDoubleDQN
from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.evaluation import evaluate_agent
from sb3_dueling_per.visualization.dashboard import HEIGHT, WIDTH, Dashboard
from sb3_dueling_per.visualization.renderer import EpisodeRenderer
from sb3_dueling_per.visualization.saliency import compute_saliency_maps
from sb3_dueling_per.visualization.video import encode_video
from tests.cli.envs import CHOICE
from tests.helpers import RandomObservationEnv, make_image_space


class PageParser(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_videos_are_in_color_at_game_speed_and_report_step_limit(run_cli):
    flags = ["watch", "--episodes", 1, "--max-episode-steps", 10]
    assert "1 episode reached the step limit" in run_cli(*flags, "--video", "my 100%d.mp4", "--saliency")
    with closing(imageio_ffmpeg.read_frames("my 100%d.mp4")) as frames:
        metadata, first_frame = next(frames), np.frombuffer(next(frames), np.uint8).reshape(HEIGHT, WIDTH, 3)
    assert metadata["fps"] == 35
    assert metadata["duration"] == pytest.approx(9 * 4 / 35 + 1, abs=0.05)
    assert np.ptp(first_frame[:480, :640], axis=2).mean() > 3
    run_cli(*flags, "--video", "film.gif")
    with Image.open("film.gif") as gif:
        assert gif.n_frames * gif.info["duration"] / 1000 == pytest.approx(metadata["duration"], rel=0.05)
    assert sorted(path.name for path in Path().iterdir()) == ["film.gif", "my 100%d.mp4"]


def test_gif_encoder_does_not_buffer_frames():
    memory_sizes = []

    def generate_frames():
        for index in range(101):
            if index in (40, 100):
                (encoder,) = (child for child in psutil.Process().children() if "ffmpeg" in child.name())
                memory_sizes.append(encoder.memory_info().rss)
            yield np.full((HEIGHT, WIDTH, 3), index, np.uint8)

    encode_video(generate_frames(), 12.5, Path("film.gif"))
    assert memory_sizes[1] - memory_sizes[0] < 40e6  # 60 buffered frames take 109 MB


def test_window_shows_frames_until_it_is_closed(run_cli, monkeypatch):
    from doom_envs.window import Window, pygame

    frames = []

    def show_and_close(window, frame, show=Window.show):
        frames.append(frame)
        if len(frames) == 3:
            pygame.event.post(pygame.event.Event(pygame.QUIT))
        return show(window, frame)

    monkeypatch.setattr(Window, "show", show_and_close)
    run_cli("watch")
    assert len(frames) == 3


@pytest.mark.parametrize("actions", ["offset", "joint", "branched", "binary"])
def test_masked_agent_trains_evaluates_and_renders_only_valid_actions(actions, train_new_run, monkeypatch):
    settings = {"env_kwargs": {"actions": actions, "masked": True}, "use_action_masks": True, "learning_starts": 9}
    agent = Agent.load(train_new_run(18, CHOICE, eval_freq=9, eval_episodes=2, settings=settings | {"n_envs": 3}))
    assert evaluate_agent(agent, 4)["mean_score"] == 3  # the env raises on an invalid action
    decisions = []

    def record_decision(dashboard, decision, status, draw_decision=Dashboard.draw_decision):
        decisions.append(decision)
        draw_decision(dashboard, decision, status)

    monkeypatch.setattr(Dashboard, "draw_decision", record_decision)
    with closing(EpisodeRenderer(agent, 2, show_saliency=True)) as renderer:
        assert len(list(renderer.render_frames())) == 8
    assert len(decisions) == 6
    for decision in decisions:
        assert np.isfinite(decision.advantages).nonzero()[0].tolist() == decision.selected_indices
        assert decision.input_frames.shape == (1, 36, 36, 3)
        assert [saliency_map.max() for saliency_map in decision.saliency_maps] == [1, 1]


def test_saliency_finds_pixels_that_each_stream_reads():
    env = RandomObservationEnv(make_image_space(1, 9, 9))
    model = DuelingDoubleDQN("MlpPolicy", env, policy_kwargs={"net_arch": []}, normalize_observations=False)
    weight = th.zeros(4, 81)
    weight[0, 1 * 9 + 1] = weight[2, 7 * 9 + 7] = 1
    model.q_net.q_net[0].load_state_dict({"weight": weight, "bias": th.zeros(4)})
    value, advantage = compute_saliency_maps(model, np.full((1, 1, 9, 9), 200, np.uint8), np.array([1]))
    assert (value[1, 1], value[7, 7], advantage[1, 1], advantage[7, 7]) == pytest.approx((1, 0, 0, 1), abs=1e-5)


def test_report_is_self_contained_groups_seeds_and_escapes_names(doom_run, run_cli):
    for name, change in (("second seed", {"seed": 1}), ("other", {"minutes": 3})):
        config_path = Path(shutil.copytree(doom_run, name)) / "run.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | change))
    run_cli("report", doom_run, "second seed", "other")
    for page, video_count in ((PageParser(doom_run / "report.html"), 1), (PageParser("report.html"), 2)):
        assert "a <b>run" in page.text
        assert "b" not in page.tags
        assert (page.tags.count("img"), page.tags.count("video")) == (7, video_count)
        assert all(source.startswith("data:") for source in page.sources)
    assert "a <b>run and 1 more" in page.text
    assert page.text.count("Interquartile mean of 2 seeds") == 1
