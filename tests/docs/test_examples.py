"""The commands and Python examples of the README and of every page under docs/."""

from functools import cache

import pytest
from support.example_runner import ExampleRunner
from support.markdown import PAGES, extract_code_blocks

from brain_decoding.api import fitting

SEPARATELY_TESTED_PAGES = ("pipelines.md", "examples.md")
"""See tests/cli/test_pipelines.py and test_worked_examples.py."""


def has_examples(page):
    blocks = extract_code_blocks(page)
    return any(
        block.language in ("python", "yaml") or list(block.iter_commands()) for block in blocks
    )


@pytest.fixture
def runner(working_directory, monkeypatch, trained_directory):
    # Otherwise other tests would get the shortened settings from the API's cache.
    monkeypatch.setattr(fitting, "_parse_args", cache(fitting._parse_args.__wrapped__))
    return ExampleRunner(monkeypatch, trained_directory)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if has_examples(page) and page.name not in SEPARATELY_TESTED_PAGES],
    ids=lambda page: page.name,
)
def test_page_examples_run(page, runner):
    assert runner.run_page(page) > 0


@pytest.mark.parametrize(
    ("language", "example", "cause"),
    [
        ("bash", "brain-decoding fit --config linear \\\n  --data.windw 20", "--data.windw 20"),
        ("sh", "brain-decoding crossval --config gcn --data.split.folds x --output y", "is x"),
        ("bash", "brain_decoding fit", "cannot run"),
        ("", "python benchmarks/estimator.py scans.csv --fods 2", "--fods"),
        ("yaml", "data:\n  windw: 20", "windw"),
        ("python", "from brain_decoding import Classifer", "cannot import"),
    ],
)
def test_invalid_example_fails(language, example, cause, runner, working_directory, capsys):
    (page := working_directory / "page.md").write_text(f"Text.\n\n```{language}\n{example}\n```\n")
    with pytest.raises(BaseException, match=r"In page\.md, the block at line 4") as failure:
        runner.run_page(page)
    assert cause in f"{failure.value} {capsys.readouterr().err}"
