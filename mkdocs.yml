site_name: driftcal
site_dir: build/site
use_directory_urls: false # So that the site opens from a folder.
exclude_docs: |
  *.py
  *.pyc
hooks: [docs/generate.py]
validation: { omitted_files: warn, unrecognized_links: warn, anchors: warn }
theme: { name: readthedocs, highlightjs: false, navigation_depth: 2 }
extra_css: [site.css]
markdown_extensions: [pymdownx.superfences, pymdownx.highlight: { noclasses: true }]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            heading_level: 3
            extensions: [docs/fence_doctests.py]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options: { warnings: false }
nav:
  - index.md
  - concepts.md
  - Recipes:
      - recipes/is-it-calibrated.md
      - recipes/fraud.md
      - recipes/credit.md
      - recipes/neural.md
      - recipes/threshold.md
      - recipes/nightly.md
      - recipes/going-live.md
      - recipes/incident.md
  - Library: [calibrators.md, live.md, findings.md, steering.md, metrics.md, extending.md]
  - Logs: [replay.md, cli.md, spark.md]
  - Serving: [service.md, fleet.md, integrations.md, json-map.md]
  - Background: [methods.md, evidence.md, benchmarks.md]
  - Reference: [api.md, flags.md, routes.md, state.md, changelog.md, development.md]
