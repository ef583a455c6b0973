"""Maps the three top-level source folders into the recordmill package.

The symlinks in recordmill/ show the same layout to type checkers. The mapping here keeps an
install whole when it is made from a clone without symlinks.
"""

from setuptools import find_packages, setup

FOLDERS = ("pipelines", "transforms", "schemas")

packages = set(find_packages(include=["recordmill", "recordmill.*"]))
for folder in FOLDERS:
    packages.add(f"recordmill.{folder}")
    packages.update(f"recordmill.{folder}.{name}" for name in find_packages(folder))

setup(
    packages=sorted(packages),
    package_dir={"recordmill": "recordmill"} | {f"recordmill.{name}": name for name in FOLDERS},
    package_data={"recordmill": ["py.typed"], "recordmill.report": ["*.html"]},
)
