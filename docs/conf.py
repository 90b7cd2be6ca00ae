"""Sphinx's settings: ``sphinx-build -W docs build/manual``."""

from importlib import metadata

project = "xsoilcnn"
release = metadata.version(project)

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "py:obj"

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"
autodoc_preserve_defaults = True
add_module_names = False
napoleon_use_ivar = True
napoleon_use_rtype = False

html_theme = "furo"
html_title = project
html_show_copyright = False
html_static_path = ["style"]
html_css_files = ["tables.css"]
