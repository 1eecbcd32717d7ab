site_name: torchfedshard
site_description: Exact, reproducible federated sharding, reshuffling and sampling for PyTorch
strict: true
use_directory_urls: false  # So that the built pages also open from a folder.
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/hooks.py]
watch: [torchfedshard, examples, CHANGELOG.md, CONTRIBUTING.md]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false  # The pages then load nothing from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
extra_css: [style.css]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list

nav:
  - Overview: index.md
  - Start:
      - install.md
      - tutorial.md
      - troubleshooting.md
  - Training:
      - loader.md
      - speed.md
      - frameworks.md
      - sampler.md
      - orders.md
      - reshuffling.md
  - Federated experiments:
      - partitions.md
      - clients.md
      - exchange.md
      - silos.md
      - privacy.md
      - cookbook.md
      - flower.md
  - Data:
      - data.md
      - files.md
      - label-files.md
      - mindrecord.md
  - API reference:
      - api/partitions.md
      - api/exchanges.md
      - api/sampling.md
      - api/loading.md
      - api/silos.md
      - api/integrations.md
  - More:
      - performance.md
      - accuracy.md
      - formats.md
      - Changelog: CHANGELOG.md
      - Contributing: CONTRIBUTING.md
