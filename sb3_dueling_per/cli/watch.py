"""`dueling-per watch`"""

import argparse

from sb3_dueling_per.experiments.agent import Agent
from sb3_dueling_per.experiments.evaluation import format_step_limit_count
from sb3_dueling_per.visualization.renderer import EpisodeRenderer
from sb3_dueling_per.visualization.video import record_video, show_in_window


def main(args: argparse.Namespace) -> None:
    agent = Agent.load(args.path, args.env, args.conf_file, dict(args.set))
    renderer = EpisodeRenderer(agent, args.episodes, args.seed, args.skill, args.max_episode_steps, args.saliency)
    if args.video:
        record_video(renderer, args.video)
    else:
        show_in_window(renderer, agent.env_id)
    summary = f"Wrote {args.video}" if args.video else f"Episodes shown: {len(renderer.episodes)}"
    print(summary + format_step_limit_count(sum(episode.reached_step_limit for episode in renderer.episodes)))
