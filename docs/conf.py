"""Sphinx's settings. The source folder is the repository's root, so links work as on GitHub."""

import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parent
sys.path[:0] = [str(DOCS / "_ext"), str(DOCS.parent)]

project = "pytest-inductor-accuracy"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated"]

root_doc = "docs/index"
include_patterns = ["docs/**.md", "README.md", "CHANGELOG.md", "CONTRIBUTING.md"]
exclude_patterns = [".*", "accuracy-results", "site"]

# Every heading gets the anchor that GitHub gives it. A link to any other anchor is a warning.
myst_heading_anchors = 4

# Quotes and dashes stay as they are typed in code and on a command line.
smartquotes = False

# Docstrings write `name` for code.
default_role = "literal"
add_module_names = False
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries = False

html_theme = "furo"
html_title = project
html_show_copyright = False
html_copy_source = False
html_extra_path = ["_root"]
