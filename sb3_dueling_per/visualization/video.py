"""Encodes rendered episodes as a video, or shows them in a window."""

import math
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path

import imageio_ffmpeg
import numpy as np

from sb3_dueling_per.experiments.progress import ProgressDisplay
from sb3_dueling_per.files import PARTIAL_SUFFIX, atomic_write
from sb3_dueling_per.visualization.dashboard import HEIGHT, WIDTH
from sb3_dueling_per.visualization.renderer import EpisodeRenderer

# The ffmpeg commands for each format. The first one reads the frames, and the last one writes `video.<suffix>`.
# A GIF's palette depends on all frames, so a single command would buffer them in memory.
_FFMPEG_PASSES = {
    ".mp4": ["-c:v libx264 -pix_fmt yuv420p -preset veryfast -crf 24 -movflags +faststart video.mp4"],
    ".gif": [
        "-vf fps=12.5,scale=840:-1:flags=lanczos -c:v libx264rgb -preset ultrafast -qp 0 lossless.mkv",
        "-i lossless.mkv -vf palettegen=96 -update 1 palette.png",
        "-i lossless.mkv -i palette.png -lavfi paletteuse=dither=none video.gif",
    ],
}


def record_video(renderer: EpisodeRenderer, path: Path, max_seconds: float | None = None) -> None:
    """Write the episodes of `renderer`, up to `max_seconds` of them, to the `.mp4` or `.gif` file `path`."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # envs that render with pygame would require a display
    with closing(renderer), closing(renderer.render_frames()) as frames:
        frame_count = math.ceil(max_seconds * renderer.fps) if max_seconds else None
        encode_video(_report_progress(islice(frames, frame_count), renderer), renderer.fps, path)


def encode_video(frames: Iterable[np.ndarray], fps: float, path: Path) -> None:
    """Encode `frames`, each `(HEIGHT, WIDTH, 3)`, to the `.mp4` or `.gif` file `path`, in constant memory."""
    if (suffix := path.suffix.lower()) not in _FFMPEG_PASSES:
        raise ValueError(f"A video's file name must end in .mp4 or .gif, not {path}")
    first_pass, *later_passes = _FFMPEG_PASSES[suffix]
    # The system's temporary directory can be in memory.
    with atomic_write(path) as file, tempfile.TemporaryDirectory(PARTIAL_SUFFIX, ".", path.parent) as directory:
        _run_ffmpeg(f"-f rawvideo -pix_fmt rgb24 -s {WIDTH}x{HEIGHT} -r {fps} -i - {first_pass}", directory, frames)
        for arguments in later_passes:
            _run_ffmpeg(arguments, directory)
        with Path(directory, f"video{suffix}").open("rb") as encoded_file:
            shutil.copyfileobj(encoded_file, file)


def show_in_window(renderer: EpisodeRenderer, title: str) -> None:
    """Show the episodes of `renderer` in real time, until they end or the user closes the window."""
    from doom_envs.window import Window  # imports pygame

    with closing(renderer), closing(Window(title, renderer.fps)) as window:
        if not window.visible:
            raise RuntimeError("There is no display for a window; write a file with --video agent.mp4")
        for frame in renderer.render_frames():
            if not window.show(frame):
                break


def _report_progress(frames: Iterable[np.ndarray], renderer: EpisodeRenderer) -> Iterator[np.ndarray]:
    with ProgressDisplay() as display:
        for index, frame in enumerate(frames):
            if display.is_due():
                fraction = len(renderer.episodes) / renderer.episode_count
                display.show_progress(fraction, f"encoded {index / renderer.fps:,.0f} s of video")
            yield frame


def _run_ffmpeg(arguments: str, directory: str, frames: Iterable[np.ndarray] = ()) -> None:
    command, log_path = [imageio_ffmpeg.get_ffmpeg_exe(), "-v", "error", *arguments.split()], Path(directory, "log")
    with (
        log_path.open("wb") as log,
        subprocess.Popen(command, cwd=directory, stdin=subprocess.PIPE, stderr=log) as process,
    ):
        assert process.stdin is not None
        for frame in frames:
            try:
                process.stdin.write(frame.tobytes())
            except BrokenPipeError:  # ffmpeg has failed, and its log has the cause
                break
        process.communicate()
    if process.returncode:
        raise RuntimeError(f"ffmpeg exited with status {process.returncode}: {log_path.read_text(errors='replace')}")
