"""A window that shows frames at a fixed frame rate."""

import os

import numpy as np

os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
import pygame


class Window:
    def __init__(self, title: str, fps: float) -> None:
        pygame.display.init()
        self._title, self._fps = title, fps
        self._clock = pygame.time.Clock()
        self._window: pygame.Window | None = None

    @property
    def visible(self) -> bool:
        """False if there is no display."""
        return pygame.display.get_driver() != "offscreen"

    def show(self, frame: np.ndarray) -> bool:
        """Display an RGB frame of shape `(height, width, 3)`. Return False if the user closed the window."""
        surface = pygame.surfarray.make_surface(frame.swapaxes(0, 1))
        self._window = self._window or pygame.Window(self._title, surface.size)
        self._window.get_surface().blit(surface)
        self._window.flip()
        self._clock.tick(self._fps)
        return not any(event.type in (pygame.QUIT, pygame.WINDOWCLOSE) for event in pygame.event.get())

    def close(self) -> None:
        if self._window is not None:
            self._window.destroy()
            self._window = None
