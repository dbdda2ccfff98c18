"""The examples in the README and the docs run, and their links lead somewhere."""

import os
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import truezero
from support.training import config, on_ranks

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
EXAMPLES = {name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.S | re.M) for name, page in PAGES.items()}


class MyModel(nn.Module):
    """Stands for the reader's model, where an example does not build one."""

    def __init__(self):
        super().__init__()
        self.head, self.lm_head = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.lm_head(self.head(x))


@pytest.mark.parametrize("name", [name for name, blocks in EXAMPLES.items() if blocks])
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


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_to_files_and_headings(name):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", PAGES[name].read_text()):
        file, _, anchor = target.partition("#")
        path = PAGES[name].parent / file if file else PAGES[name]
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w\- ]", "", line.lower()).replace(" ", "-") for line in headings], target
