site_name: recordmill
site_dir: build/site
strict: true
use_directory_urls: false
hooks: [docs/front_pages.py]
exclude_docs: "*.py\n__pycache__/"
theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
nav:
  - Start here:
      - index.md
      - tutorial.md
  - Your data:
      - pairs.md
      - objects.md
      - patches.md
      - scans.md
      - tiles.md
      - pyramids.md
      - facies.md
      - coordinates.md
      - proteins.md
      - rows.md
      - build.md
  - How to:
      - running.md
      - splits.md
      - versions.md
      - training.md
      - pytorch.md
      - loaders.md
      - reading.md
      - repack.md
      - export.md
      - clusters.md
      - slurm.md
      - scheduling.md
      - new-job.md
  - Reference:
      - flags.md
      - api.md
      - formats.md
      - outputs.md
      - errors.md
      - benchmarks.md
      - architecture.md
      - changelog.md
