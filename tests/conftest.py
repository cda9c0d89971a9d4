import os
import signal

import pytest
import torch as th
from hypothesis import settings

os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that tests start
os.environ["SDL_VIDEODRIVER"] = "dummy"
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it, and children inherit that
th.set_num_threads(1)
th.backends.cudnn.deterministic, th.backends.cudnn.allow_tf32 = True, False  # so that runs on a GPU can be compared
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
