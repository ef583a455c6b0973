"""The flags by which the rows of a file become inputs, and paths give classes and splits."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from recordmill.schemas.config import Limit, Pattern, Words
from recordmill.schemas.splits import SplitConfig

BY_FOLDER = "folder"
LABEL = "label"
"""The feature with the class that --label_by finds."""


class RowsConfig(SplitConfig):
    placing = SplitConfig.placing | {"label_by", "split_folders"}

    rows: bool = False
    """Make an input of each row of each file: of a table, an array, an archive or a FASTA file."""
    columns: Words = ()
    """With --rows, take only these columns."""
    label_by: Pattern | None = None
    """Take a class from the path, for the feature 'label': with the word folder, the folder's
    name, or else what this regular expression finds."""
    split_folders: bool = True
    """Let folders named train, val and test give the split. With --rows, files' names do too."""
    max_row_mb: Limit = 256
    """Refuse a file that has a row or a line of more MB than this."""
    max_rows: Annotated[Limit, Field(lt=2**31)] = 200_000_000
    """Refuse more rows than this. Planning takes about 150 bytes of memory for each."""
    max_expansion: Limit = 250
    """Refuse a zip or gzip file that inflates to over this many times its size, plus 128 MiB."""

    @property
    def has_a_table(self) -> bool:
        return self.rows or super().has_a_table

    @property
    def has_classes(self) -> bool:
        return bool(self.label_by) or super().has_classes

    @property
    def may_split_by_layout(self) -> bool:
        return self.split_folders and not (self.split_by or self.split_column)

    @model_validator(mode="after")
    def _rows_agree(self) -> Self:
        if self.columns and not self.rows:
            raise ValueError("--columns needs --rows")
        if self.label_by and self.stratify_column:
            raise ValueError("give only one of --label_by and --stratify_column")
        if self.rows and getattr(self, "shards", None) == "auto":
            raise ValueError("with --rows each row's place is kept, so --shards cannot be auto")
        return self
