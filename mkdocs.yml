# `make docs` gathers the pages, and the files that they link to, in the folder that DOCS_SOURCE names.
site_name: torchferry
docs_dir: !ENV DOCS_SOURCE
use_directory_urls: false
exclude_docs: |
  !.ci/
  !.github/
validation:
  anchors: warn
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            docstring_options: {warn_missing_types: false}
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Start: [docs/install.md, docs/tutorial.md, docs/profile.md, docs/recipes.md]
  - Batches: [docs/python.md, docs/guarantees.md, docs/loaders.md, docs/integrations.md, docs/cpp.md]
  - Large models: [docs/offload.md, docs/checkpoints.md, docs/training.md, docs/activations.md]
  - Without a GPU: [docs/checker.md, docs/simulator.md]
  - Reference: [docs/reference.md, docs/performance.md, docs/limits.md, CHANGELOG.md]
  - Development: [docs/architecture.md, CONTRIBUTING.md]
