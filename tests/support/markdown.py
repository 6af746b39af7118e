"""Extract the code examples from the Markdown pages of the documentation."""

import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELL_LANGUAGES = ("bash", "sh", "shell", "console")
FENCE_PATTERN = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.M | re.S)
PROJECT_COMMAND_PATTERN = re.compile(
    r"(\$ )?(brain-decoding |python (-m brain_decoding|benchmarks/))"
)


class CodeBlock(NamedTuple):
    language: str
    text: str
    line_number: int

    @property
    def file_name(self):
        """The file that a leading comment such as `# mine.yaml` names, if any."""
        match = re.match(r"# *([\w./-]+\.(?:py|yaml))\b", self.text)
        return match and match[1]

    def iter_commands(self):
        """Yield each command's tokens; without a language, only this project's commands."""
        for line in self.text.replace("\\\n", " ").splitlines():
            if self.language == "console" and not line.startswith("$ "):
                continue
            is_project_command = not self.language and PROJECT_COMMAND_PATTERN.match(line)
            if self.language in SHELL_LANGUAGES or is_project_command:
                tokens = []
                for token in [*shlex.split(line.removeprefix("$ "), comments=True), "&&"]:
                    if token not in ("&&", "|", ">"):
                        tokens.append(token)
                        continue
                    if tokens:
                        yield tokens
                    if token != "&&":
                        break
                    tokens = []


def extract_code_blocks(page):
    """Return the fenced blocks of the file `page`, in order."""
    text = page.read_text(encoding="utf-8")
    return [
        CodeBlock(match[2], textwrap.dedent(match[3]), text.count("\n", 0, match.start(3)) + 1)
        for match in FENCE_PATTERN.finditer(text)
    ]
