site_name: stepadapt
site_description: Optax transformations that set the step size during training.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
extra_css: [extra.css]
markdown_extensions: [pymdownx.superfences, tables]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            docstring_options: { warnings: false }
exclude_docs: |
  figures/*.py
  results/scores/
  results/baselines/
validation:
  anchors: warn
nav:
  - Getting started: index.md
  - Guides:
      - A complete training loop: training.md
      - Workloads: workloads.md
      - When a run goes wrong: troubleshooting.md
  - Reference:
      - How auto works: auto.md
      - Directions, options and diagnostics: options.md
      - API reference: api.md
  - Measurements:
      - Results: results/report.md
      - The benchmark: benchmark.md
      - The cost of an update: speed.md
  - For researchers:
      - The published rules: rules.md
      - The papers' experiments: studies.md
      - Architecture: architecture.md
