"""Rules of the architecture that import-linter cannot express."""

import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "brain_decoding"
PRESENTATION = ("cli", "api", "studies", "parsing", "reports", "__init__.py")


def test_only_presentation_names_command_line_flags():
    paths = [
        p for p in PACKAGE.rglob("*.py") if p.relative_to(PACKAGE).parts[0] not in PRESENTATION
    ]
    assert len(paths) > 50
    flag = re.compile(r"(?<![-\w])--[a-z{]")
    assert [path for path in paths if flag.search(path.read_text(encoding="utf-8"))] == []


def test_generated_reference_is_current():
    pages = runpy.run_path(str(ROOT / "docs" / "generate_reference.py"))["generate_pages"]()
    for name, text in pages.items():
        stored = (ROOT / "docs" / name).read_text(encoding="utf-8")
        assert stored == text, "Run: python docs/generate_reference.py"
