site_name: pyro_swag
site_description: Uncertainty from SGD, as a Pyro guide and for plain PyTorch networks
strict: true
use_directory_urls: false  # So that the pages also open straight from the disk.
hooks: [docs/theme/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
watch: [README.md, CHANGELOG.md, pyro_swag]
extra_css: [theme/extra.css]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The site fetches nothing from the network.
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark mode}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light mode}

markdown_extensions:
  - admonition
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false}
            filters:
              - "!^_"
              - "^__call__$"
              # What the package's own classes use of each other.
              - "!^(extra_repr|is_fitted|is_stepping|iterate|options|potential|prepare|result|run)$"
              - "!^(serving|start_stepping)$"
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_source: false
            show_symbol_type_toc: true

nav:
  - Home: index.md
  - Start here:
      - tutorial-statistics.md
      - tutorial-network.md
      - examples.md
  - Pyro models:
      - pyro-guide.md
      - svi.md
      - data.md
      - network-guide.md
  - Plain networks:
      - training-loop.md
      - checkpoints.md
      - serving.md
      - scaling-out.md
  - Judging and keeping a fit:
      - comparing.md
      - arviz.md
      - diagnostics.md
      - saving.md
      - limits.md
  - Method and evidence:
      - method.md
      - benchmarks.md
      - deep-networks.md
  - API reference:
      - reference/package.md
      - reference/results.md
      - reference/baselines.md
      - reference/scores.md
      - reference/plots.md
      - reference/integrations.md
  - The project:
      - architecture.md
      - changelog.md
