"""Clusters of homologues, as MMseqs2 and CD-HIT write them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from recordmill.engine.result import Result
from recordmill.errors import InputError
from recordmill.formats.marks import marks_in
from recordmill.formats.tables import Table
from recordmill.formats.text import read_text
from recordmill.inputs.input import Input
from recordmill.jobs.proteins.files import accession_key
from recordmill.jobs.proteins.sequences import keys_by_first_word, keys_of_header
from recordmill.schemas.proteins import ProteinsConfig

_CLUSTER = re.compile(r"^\s*>Cluster \d+", re.M | re.I)
_MEMBER = re.compile(r">(.*?)\.\.\.\s+(\*)?")
# Without -d 0, CD-HIT cuts a name to this.
_CUT_LENGTH = 19


def _from_cd_hit(text: str) -> Iterator[tuple[str, str]]:
    """A cluster goes by its representative, since its number changes as others are added."""
    for cluster in _CLUSTER.split(text)[1:]:
        members = _MEMBER.findall(cluster)
        first = max(members, key=lambda member: member[1], default=[""])[0]
        yield from ((first, name) for name, _ in members)


def _from_mmseqs(
    path: str, wanted: set[str], keys_of: Callable[[str], set[str]], config: ProteinsConfig
) -> Iterator[tuple[str, str]]:
    def fit(start: Table) -> int:
        return sum(not wanted.isdisjoint(keys_of(line.cell(1))) for line in start.lines)

    lines = Table.read(path, config.max_text_mb, fit).lines
    marks = marks_in({line.cell(0) for line in lines}, "", config.literal_cells)
    # NA is no mark where it is a protein, as a virus's neuraminidase is.
    marks = {mark for mark in marks if not mark or wanted.isdisjoint(keys_of(mark))}
    for line in lines:
        if line.cell(0) not in marks and line.cell(1):
            yield line.cell(0), line.cell(1)


def with_clusters(proteins: Sequence[Input], config: ProteinsConfig, result: Result) -> list[Input]:
    """Gives each its cluster as its group."""
    path, wanted = str(config.clusters), {accession_key(each.name) for each in proteins}
    text = read_text(path, config.max_text_mb)
    is_cd_hit = _CLUSTER.search(text)
    shortened = keys_by_first_word(config)

    def keys_of(member: str) -> set[str]:
        return shortened.get(member) or keys_of_header(member)

    whole, cut = defaultdict(set), defaultdict(set)
    for cluster, member in (
        _from_cd_hit(text) if is_cd_hit else _from_mmseqs(path, wanted, keys_of, config)
    ):
        for key in keys_of(member) & wanted:
            whole[key].add(cluster)
        if is_cd_hit and len(member) == _CUT_LENGTH:
            cut[member].add(cluster)
    found = [whole[accession_key(e.name)] or cut[e.name[:_CUT_LENGTH]] for e in proteins]
    if not any(found):
        reason = f"no cluster has a member with a protein's name, such as {proteins[0].name}."
        remedy = "Give CD-HIT's .clstr file, or MMseqs2's table of representative and member."
        raise InputError(path, reason, remedy)
    usable = []
    for each, clusters in zip(proteins, found, strict=True):
        with result.attempt(each._replace(files=())):
            if not clusters:
                raise InputError(path, "it is in no cluster.", "Cluster all sequences again.")
            if len(clusters) > 1:
                reason = f"its name is in the clusters of {' and '.join(sorted(clusters)[:2])}."
                remedy = (
                    "Give each sequence its own name, and run CD-HIT with -d 0 to keep it whole."
                )
                raise InputError(path, reason, remedy)
            usable.append(each._replace(group=min(clusters)))
    return usable
