"""Reading back what Beam's sink wrote, since it neither counts, checksums nor syncs its files."""

from concurrent.futures import ThreadPoolExecutor

from recordmill.dataset.checksums import TRUSTED, check_file
from recordmill.engine.books import StagedFile, Tally
from recordmill.engine.parts import file_format
from recordmill.engine.run import Run
from recordmill.engine.spans import Finder
from recordmill.engine.units import Unit
from recordmill.formats import storage


def audit_file(unit: Unit, run: Run, tally: Tally) -> None:
    """The unit's part is the file's path and its final name."""
    (file, name), gzip = unit.part, run.destination.series[unit.series].gzip
    sizes = run.get("sizes", keep=True)
    with ThreadPoolExecutor(1) as pool:
        synced = pool.submit(storage.sync, file)
        finder = Finder(unit.series, name, sizes, tally) if sizes else None
        records, checksum = check_file(file, TRUSTED, finder)
        synced.result()
    tally.files.append(StagedFile.of(file, name, file_format(gzip), checksum, records))
