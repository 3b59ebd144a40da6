"""Sphinx's settings for `make docs`.

The source folder is the project's root, so that a page's relative links lead to the
same files on the site as in a checkout.
"""

import sys
from pathlib import Path

from rpcbackends import __version__

sys.path.insert(0, str(Path(__file__).parents[1]))

project = "rpcbackends"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "docs.extension",
]
root_doc = "docs/index"
include_patterns = ["*.md", "docs/**.md", "**/README.md"]
exclude_patterns = [".*", "build", "dist"]
default_role = "code"
myst_heading_anchors = 3

autodoc_preserve_defaults = True
autodoc_class_signature = "mixed"
add_module_names = False
python_maximum_signature_line_length = 88
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"rpcbackends {release}"
html_show_copyright = False
html_copy_source = False
