"""The examples in the README and the docs run, their configs work, and their links lead somewhere."""

import ast
import json
import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import truezero
from support.training import config, on_ranks
from truezero.config import read_config
from truezero.config.keys import Verdict
from truezero.config.review import review

ROOT = Path(__file__).parent.parent
PAGES = {str(page.relative_to(ROOT)): page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def blocks(language):
    """The code blocks of each page that has any in this language."""
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.S | re.M)
    return {name: found for name, page in PAGES.items() if (found := pattern.findall(page.read_text()))}


EXAMPLES, FRAGMENTS, CONFIGS = blocks("python"), blocks("py"), blocks("json")


class MyModel(nn.Module):
    """Stands for the reader's model, where an example does not build one."""

    def __init__(self):
        super().__init__()
        self.head, self.lm_head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.lm_head(self.head(x))


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples_run(name, tmp_path):
    def run():
        os.chdir(tmp_path)
        model, settings = MyModel(), config(3) | {"optimizer": {"type": "AdamW"}}
        names = {"torch": torch, "truezero": truezero, "MyModel": MyModel, "model": model, "config": settings}
        names["engine"] = truezero.initialize(model=model, config=settings)[0]
        for block in EXAMPLES[name]:
            exec(compile(block, name, "exec"), names)
        assert all(param.isfinite().all() for param in names["engine"].parameters())

    on_ranks(run)


@pytest.mark.parametrize("name", FRAGMENTS)
def test_fragments_are_python(name):
    assert all(ast.parse(fragment).body for fragment in FRAGMENTS[name])


@pytest.mark.parametrize("name", CONFIGS)
def test_every_key_of_the_configs_works(name):
    for text in CONFIGS[name]:
        given = json.loads(text, object_hook=lambda block: {k: v for k, v in block.items() if v != "auto"})
        assert {finding.verdict for finding in review(read_config(given))[1]} == {Verdict.WORKS}


def test_pages_that_the_code_names_exist():
    files = [path for folder in ("src", "tests", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {page for path in files for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text())}
    assert named
    assert named <= PAGES.keys()


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[name].read_text()):
        file, _, anchor = target.partition("#")
        path = PAGES[name].parent / file if file else PAGES[name]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", line.lower()).replace(" ", "-") for line in headings], target
