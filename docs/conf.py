"""How Sphinx builds the manual. `make docs` runs it."""

import re

import daskload

project, release = "daskload", daskload.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
html_theme, html_title = "furo", f"daskload {release}"
html_show_copyright = html_copy_source = False
myst_heading_anchors = 3
html_show_search_summary = False  # a page opened from a folder may not fetch the others
smartquotes = False  # they would turn --flag into a dash

default_role = "py:obj"  # `convert` in a docstring becomes a link
autodoc_typehints = "none"  # they name private aliases; the docstrings say what is taken
autodoc_member_order = "bysource"
autodoc_inherit_docstrings = False  # torch's do not build here
autodoc_default_options = {"members": True, "inherited-members": "Module, Optimizer, BaseException"}
add_module_names = True
maximum_signature_line_length = 100
toc_object_entries_show_parents = "hide"

_MADE_BY_DASKLOAD = daskload.Dataset, daskload.Stats
_ALSO_MADE = "SparseBatch", ".Step", ".Tagger"


def _public_signature(app, what, name, thing, options, signature, returns):
    if any(thing is each for each in _MADE_BY_DASKLOAD) or name.endswith(_ALSO_MADE):
        return "", None
    if signature and name.startswith("daskload.steps."):  # fitting fills these in
        signature = re.sub(r"(, )?\b(state|_\w+)=None", "", signature)
        signature = re.sub(r"(, )?\*\)", ")", signature)
    return signature, returns


def _examples_as_code(app, context, lines):
    """A command's epilog holds command lines, in which `*` must stay as it is."""
    commands = [line.lstrip("| ") for line in lines if "daskload " in line]
    if commands:
        lines[:] = [".. code-block:: sh", "", *(f"   {command}" for command in commands), ""]


def setup(app):
    app.connect("sphinx-click-process-epilog", _examples_as_code)
    app.connect("autodoc-process-signature", _public_signature)
