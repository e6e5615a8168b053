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
  - Home: index.md
  - Quick start: quickstart.md
  - Tutorial: tutorial.md
  - How-to guides:
      - how-to/own-data.md
      - how-to/people.md
      - how-to/compare-defenses.md
      - how-to/estimators.md
      - how-to/plug-ins.md
      - how-to/notebook.md
      - how-to/own-model.md
      - how-to/outputs.md
      - how-to/language.md
      - how-to/pretrained.md
      - how-to/frontier.md
      - how-to/federated.md
      - how-to/continual.md
      - how-to/ship.md
      - how-to/predict.md
      - how-to/hand-over.md
      - how-to/protect.md
      - how-to/one-model.md
      - how-to/training-loop.md
      - how-to/large-studies.md
  - Explanations:
      - explanation/membership-inference.md
      - explanation/method.md
      - explanation/defenses.md
      - explanation/attacks.md
      - explanation/statistics.md
      - explanation/claims.md
      - explanation/findings.md
      - explanation/performance.md
      - explanation/architecture.md
  - Reference:
      - reference/config.md
      - reference/data.md
      - reference/tables.md
      - reference/outputs.md
      - reference/checkpoints.md
      - reference/pretrained.md
      - reference/report.md
      - reference/files.md
      - reference/publishing.md
      - reference/api.md
      - reference/glossary.md
  - Development: development.md
