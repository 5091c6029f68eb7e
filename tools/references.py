"""A Sphinx extension for links to sections and to the API, and for the API page's own text."""

import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from docutils import nodes
from sphinx import addnodes
from sphinx.util.nodes import make_refnode

SECTION = re.compile(r"(\]\((?:\w+\.(?:ipynb|md))?#)([^)\s]+)")
WORD, DOT = r'<span class="n">\w+</span>', r'<span class="o">\.</span>'  # as Pygments marks them up
DOTTED = re.compile(f"(?<!{DOT}){WORD}(?:{DOT}{WORD})*")
SCRIPT = re.compile(  # A^p, x^(a+b), P_ℓ and λ_max, but not a name such as n_rows
    r"(?<=\S)\^(?P<up>\([^()]*\)|\{[^{}]*\}|[−-]?[^\W_]+)"
    r"|(?:(?<=\b[^\W\d_])|(?<=\bmean)|(?<=\bmax)|(?<=[)‖̂]))"
    r"_(?P<down>\{[^{}]*\}|(?:max|min|[^\W_]{1,2})(?![^\W²³ᵀ]))"
)


def lead_to_sections(app: Any, page: str, source: list[str]) -> None:
    """JupyterLab names a section by its heading as typed, and MyST in lower case without marks."""
    source[0] = SECTION.sub(
        lambda link: link[1] + re.sub(r"[^\w-]", "", link[2].lower()), source[0]
    )


def entry(app: Any, name: str) -> Any:
    """The API's entry for a name as the book writes it: ``ca.train``, ``plots.show``, ``train``."""
    name = re.sub(r"^(ca|chanattn_mini)\.", "", name)
    known = app.env.get_domain("py").objects
    homes = ("chanattn_mini", "chanattn_mini.data", "chanattn_mini.data.samplers")
    return next((known[key] for home in homes if (key := f"{home}.{name}") in known), None)


def link_prose(app: Any, tree: nodes.document, page: str) -> None:
    """Make links of the package's names in backticks."""
    for literal in list(tree.findall(nodes.literal)):
        found = entry(app, literal.astext().partition("(")[0])
        if found and not isinstance(literal.parent, nodes.reference | nodes.title | nodes.inline):
            link = make_refnode(app.builder, page, found.docname, found.node_id, literal.deepcopy())
            literal.parent.replace(literal, link)


def link_code(app: Any, page: str, template: str, context: dict[str, Any], tree: Any) -> None:
    """The same in code, where a bare lower-case name may be a variable of the chapter's."""

    def link(match: re.Match) -> str:
        name = re.sub(r"<[^>]*>", "", match[0])
        if not (found := ("." in name or name[0].isupper()) and entry(app, name)):
            return match[0]
        address = f"{app.builder.get_relative_uri(page, found.docname)}#{found.node_id}"
        return f'<a class="ca-api" href="{address}">{match[0]}</a>'

    def block(match: re.Match) -> str:
        return DOTTED.sub(link, match[0])

    if "body" in context:
        context["body"] = re.sub(r"<pre>.*?</pre>", block, context["body"], flags=re.S)


def typeset(app: Any, tree: nodes.document) -> None:
    """Docstrings are plain text, for ``help``. On the page, their ^ and _ raise and lower."""
    verbatim = nodes.literal, nodes.FixedTextElement, nodes.math, addnodes.literal_strong
    for content in tree.findall(addnodes.desc_content):
        for text in list(content.findall(nodes.Text)):
            lineage = [text.parent, text.parent.parent]
            if any(isinstance(node, (*verbatim, addnodes.desc_inline)) for node in lineage):
                continue
            words, parts, done = text.astext(), [], 0
            for match in SCRIPT.finditer(words):
                kind = nodes.superscript if match["up"] else nodes.subscript
                script = (match["up"] or match["down"]).strip("(){}")
                parts += [nodes.Text(words[done : match.start()]), kind(text=script)]
                done = match.end()
            if parts:
                text.parent.replace(text, [*parts, nodes.Text(words[done:])])


def hide_private(app: Any, domain: str, kind: str, content: Any) -> None:
    """Leave the arguments that start with an underscore out of a signature, and name ReLU."""
    for parameter in list(content.parent.findall(addnodes.desc_parameter)):
        if parameter.astext().startswith("_"):
            parameter.parent.remove(parameter)
        for text in list(parameter.findall(nodes.Text)):
            text.parent.replace(text, nodes.Text(re.sub("<.* relu .*>", "torch.relu", text)))


def equip_search(app: Any, page: str, template: str, context: Any, tree: Any) -> None:
    """Give book.js a maths renderer, and how often each chapter uses each name of the API."""
    if page == "search":
        names = {name.rpartition(".")[2].lower() for name in app.env.get_domain("py").objects}
        uses = {}
        for name in app.env.found_docs:
            words = re.findall(r"\w+", Path(app.env.doc2path(name)).read_text("utf-8").lower())
            uses[name] = Counter(word for word in words if word in names)
        app.add_js_file(None, body=f"const API_USES = {json.dumps(uses, sort_keys=True)};")
        app.add_js_file(app.config.mathjax_path)


def setup(app: Any) -> dict[str, bool]:
    """Sphinx's entry point."""
    app.connect("source-read", lead_to_sections)
    app.connect("object-description-transform", hide_private)
    app.connect("doctree-read", typeset)
    app.connect("doctree-resolved", link_prose)
    app.connect("html-page-context", link_code)
    app.connect("html-page-context", equip_search)
    return {"parallel_read_safe": True}
