"""A hook for MkDocs, which makes pages of the README and the changelog."""

from pathlib import Path

from mkdocs.structure.files import File


def on_files(files, config):
    root = Path(config.config_file_path).parent
    for name, page in ("README.md", "index.md"), ("CHANGELOG.md", "changelog.md"):
        text = (root / name).read_text(encoding="utf-8")
        text = text.replace("](docs/", "](").replace("](CHANGELOG.md", "](changelog.md")
        files.append(File.generated(config, page, content=text))
    return files
