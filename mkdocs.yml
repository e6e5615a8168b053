site_name: Entangle
site_description: Measure and reduce what a neural network reveals about who was in its training set.
strict: true
use_directory_urls: false # So that site/index.html works when it is opened as a file.
exclude_docs: |
  *.py
  __pycache__/

theme:
  name: material
  font: false # The theme would otherwise load fonts from a remote server.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/fence_doctests.py]
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Quick start: index.md
  - Guides:
      - how-to/own-data.md
      - how-to/tables.md
      - how-to/compare-defenses.md
      - how-to/sweeps.md
      - how-to/ship.md
      - how-to/privacy-review.md
      - how-to/own-model.md
      - how-to/trained-models.md
      - how-to/pretrained.md
      - how-to/plug-ins.md
      - how-to/scenarios.md
      - how-to/forgetting.md
      - how-to/large-studies.md
  - Explanations:
      - explanation/audits.md
      - explanation/method.md
      - explanation/findings.md
  - Reference:
      - reference/config.md
      - reference/data.md
      - reference/files.md
      - reference/api.md
  - Development: development.md
