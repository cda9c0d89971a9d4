"""Runs the Python blocks of the docs and the examples, with short training runs, and checks the links."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest

from sb3_dueling_per.algorithm import DuelingDoubleBase
from tests.helpers import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
CODE_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
MAX_TIMESTEPS = 300


def read_python_blocks(page):
    """Return each block, padded so that its line numbers are the page's."""
    text = page.read_text(encoding="utf-8")
    return [
        "\n" * text.count("\n", 0, match.start(2)) + textwrap.dedent(match[2])
        for match in CODE_BLOCK.finditer(text)
        if match[1] == "python"
    ]


def read_prose(page):
    return CODE_BLOCK.sub("", page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    slugs = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{count}" if (count := slugs[:index].count(slug)) else slug for index, slug in enumerate(slugs)}


@pytest.fixture
def trained_models(monkeypatch):
    """The models whose `learn` was called."""
    models = []

    def learn_briefly(model, total_timesteps, *args, learn=DuelingDoubleBase.learn, **kwargs):
        models.append(model)
        model.learning_starts = min(model.learning_starts, MAX_TIMESTEPS // 3)
        model.batch_size = min(model.batch_size, 8)
        return learn(model, min(total_timesteps, MAX_TIMESTEPS), *args, **kwargs)

    monkeypatch.setattr(DuelingDoubleBase, "learn", learn_briefly)
    yield models
    for model in models:
        model.env.close()


@pytest.mark.parametrize("page", [page for page in PAGES if read_python_blocks(page)], ids=lambda path: path.name)
def test_python_blocks_run(page, trained_models):
    namespace = {"__name__": "__main__"}
    for block in read_python_blocks(page):
        exec(compile(block, page, "exec"), namespace)
    assert trained_models or ".learn(" not in "".join(read_python_blocks(page))
    assert all(model._n_updates for model in trained_models)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_runs(example, trained_models):
    runpy.run_path(str(example), run_name="__main__")
    assert trained_models or ".learn(" not in example.read_text(encoding="utf-8")
    assert all(model._n_updates for model in trained_models)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", read_prose(page)):
        target = Path(page.parent, path) if path else page
        assert target.exists(), f"{path} does not exist"
        assert not anchor or anchor in list_anchors(target), f"{target.name} has no heading for #{anchor}"
