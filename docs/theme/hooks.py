"""MkDocs hooks: the README and the changelog as pages, and formulas that need no script."""

import html
import re
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File

ROOT = Path(__file__).parents[2]
ROOT_PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
# How pymdownx.arithmatex marks a formula.
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)
# latex2mathml would set "log p" as "logp".
FUNCTION_NAME = re.compile(r"<mi>[a-z]{2,}</mi>(?=<mi>)")


def on_files(files, config):
    for source, page in ROOT_PAGES.items():
        text = (ROOT / source).read_text(encoding="utf-8").replace("](docs/", "](")
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, **_):
    for source, page in ROOT_PAGES.items():
        markdown = re.sub(rf"\]\((\.\./)?{source}", f"]({page}", markdown)
    return markdown


def on_page_content(content, page, **_):
    """Browsers render MathML themselves, so the maths works offline."""

    def rendered(match):
        tag, latex = match[1], html.unescape(match[2])
        mathml = convert(latex, display="block" if tag == "div" else "inline")
        if unknown := re.search(r">(\\[A-Za-z]+)<", mathml):
            raise PluginError(f"{page.file.src_uri}: latex2mathml does not know {unknown[1]}.")
        mathml = FUNCTION_NAME.sub(r'\g<0><mspace width="0.17em"/>', mathml)
        return f'<{tag} class="formula">{mathml}</{tag}>'

    return FORMULA.sub(rendered, content)
