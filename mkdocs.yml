site_name: tensorwire
site_description: Send and receive tensors between processes and hosts
site_dir: build/site
copyright: tensorwire is under the MIT licence.
exclude_docs: |
  /rules.mk
  /_site/*
  !/_site/style.css
not_in_nav: /licence.md
hooks: [docs/_site/pages.py]
extra_css: [_site/style.css]
extra:
  generator: false

validation:
  nav: {omitted_files: warn, not_found: warn, absolute_links: warn}
  links: {not_found: warn, anchors: warn, absolute_links: warn, unrecognized_links: warn}

theme:
  name: material
  font: false  # Its fonts come from another host.
  icon: {logo: material/swap-horizontal-bold}
  features:
    - content.code.copy
    - navigation.footer
    - navigation.indexes
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Switch to dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Switch to light}

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - pymdownx.highlight: {default_lang: python}  # For the indented examples in docstrings.
  - pymdownx.superfences

plugins:
  - search:
      separator: '[\s\-.,:()\[\]]+'  # So that `recv` finds `tensorwire.Communicator.recv`.
  - offline
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false
            docstring_style: null
            extensions: [docs/_site/signatures.py]
            filters: ["!^_"]
            heading_level: 2
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Install: install.md
  - Tutorial: tutorial.md
  - Guides:
      - Send and receive:
          - Messages: guides/messages.md
          - Values: guides/values.md
          - Collectives: guides/collectives.md
          - Servers: guides/servers.md
          - GPU tensors: guides/gpu.md
      - Run a job:
          - Joining: guides/joining.md
          - Running across hosts: guides/clusters.md
          - Elastic jobs: guides/elastic.md
          - Ray: guides/ray.md
          - Security: guides/security.md
          - Seeing what a job does: guides/observing.md
      - Switch from another library:
          - gloo: guides/coming-from-gloo.md
          - pygloo: guides/coming-from-pygloo.md
          - mpi4py: guides/coming-from-mpi4py.md
          - Paddle and JAX: guides/paddle.md
      - Build on it:
          - Channels: guides/channels.md
          - Publishing: guides/publishing.md
          - Gradients across ranks: guides/autograd.md
          - Compression: guides/codecs.md
          - Parameter server: guides/parameter-server.md
  - Reference:
      - API:
          - reference/api/index.md
          - reference/api/joining.md
          - reference/api/communicator.md
          - reference/api/requests.md
          - reference/api/values.md
          - reference/api/errors.md
          - reference/api/servers.md
          - reference/api/channels.md
          - reference/api/stores.md
          - reference/api/codecs.md
          - reference/api/autograd.md
          - reference/api/params.md
          - reference/api/torch.md
          - reference/api/cuda.md
          - reference/api/ray.md
          - reference/api/pygloo.md
          - reference/api/paddle.md
          - reference/api/lowlevel.md
      - reference/cli.md
      - reference/settings.md
      - reference/reliability.md
      - reference/lowlevel.md
      - performance.md
  - Examples: []  # docs/_site/pages.py fills it.
  - Maintainers:
      - maintainers/architecture.md
      - maintainers/protocol.md
      - maintainers/glossary.md
      - maintainers/testing.md
      - maintainers/releasing.md
      - maintainers/benchmarks.md
