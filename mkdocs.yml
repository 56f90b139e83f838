site_name: fusestep
site_description: A drop-in for torch.optim whose step is fused, guarded and exactly resumable.
use_directory_urls: false # so that site/index.html works without a server

exclude_docs: "*.py*"

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            extensions: [docs/fence_doctests.py]
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Start:
      - start/install.md
      - start/training-script.md
      - start/from-torch.md
  - Guides:
      - guides/mixed-precision.md
      - guides/memory.md
      - guides/checkpoints.md
      - guides/distributed.md
      - guides/trainers.md
      - guides/frameworks.md
      - guides/optimizers.md
      - guides/muon.md
      - guides/averaging.md
      - guides/sparse.md
      - guides/capture.md
      - guides/loop.md
      - guides/custom-optimizer.md
      - guides/warnings.md
  - Reference:
      - API:
          - reference/api/optimizers.md
          - reference/api/rules.md
          - reference/api/checkpoints.md
          - reference/api/capture.md
          - reference/api/loop.md
          - reference/api/transformers.md
          - reference/api/functional.md
          - reference/api/graph.md
          - reference/api/errors.md
      - reference/step.md
      - reference/differences.md
      - reference/state-dicts.md
      - reference/storage.md
      - reference/memory-plans.md
      - reference/muon.md
      - reference/rules.md
      - reference/checkpoints.md
      - reference/file-formats.md
      - reference/distributed.md
      - reference/trainers.md
      - reference/capture.md
      - reference/graph.md
      - reference/platforms.md
      - reference/commands.md
      - reference/performance.md
  - Internals:
      - Architecture: internals/architecture.md
      - One step, file by file: internals/step.md
      - Add a rule, a back end or a file format: internals/extending.md
      - Kernels: internals/kernels.md
      - How memory plans work: internals/memory-plans.md
      - How capture works: internals/capture.md
      - Tests and CI: internals/testing.md
