"""Adds the examples and the top folder's pages to the site, so that links work as in a checkout."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).resolve().parents[1]


def on_files(files: Files, config: MkDocsConfig) -> None:
    for name in ("CHANGELOG.md", "CONTRIBUTING.md"):
        page = (ROOT / name).read_text("utf-8").replace("](docs/", "](")
        files.append(File.generated(config, name, content=page))
    for path in sorted(ROOT.glob("examples/*.py")):
        page = f"# examples/{path.name}\n\n````python\n{path.read_text('utf-8')}````\n"
        name, unlisted = f"examples/{path.stem}.md", InclusionLevel.NOT_IN_NAV
        files.append(File.generated(config, name, content=page, inclusion=unlisted))


def on_page_markdown(markdown: str, **_: Any) -> str:
    markdown = re.sub(r"\]\(\.\./([A-Z]+\.md)", r"](\1", markdown)
    return re.sub(r"\]\(\.\./(examples/\w+)\.py\)", r"](\1.md)", markdown)
