"""Residues under the names and numbers that modelling and simulation programs give them."""

import re
from collections import defaultdict

# Protonation states and the like, in AMBER, CHARMM and GROMACS.
_VARIANTS = {
    "HIS": "HID HIE HIP HSD HSE HSP HISA HISB HISD HISE HISH HISP HIS1",
    "CYS": "CYX CYM CYSH CYS1 CYS2",
    "ASP": "ASH ASPH ASPP",
    "GLU": "GLH GLUH GLUP",
    "LYS": "LYN LSN LYP LYSH LYSN",
    "ARG": "ARN ARGN",
}
_STANDARD = "ALA ARG ASN ASP CYS GLN GLU GLY HIS ILE LEU LYS MET PHE PRO SER THR TRP TYR VAL"
_PLAIN = {name: name for name in _STANDARD.split()} | {
    variant: name for name, variants in _VARIANTS.items() for variant in variants.split()
}
# AMBER marks a chain's two ends, as in NALA and CALA.
STANDARD_NAMES = {end + variant: name for variant, name in _PLAIN.items() for end in "NC"} | _PLAIN
_WIDE_NAME = re.compile(r"^((?:ATOM  |HETATM).{11})(...\S)(.)", re.M)


def with_three_letter_names(text: str) -> str:
    """In a PDB file, a name's fourth letter would pass for the first of a two-letter chain id."""
    names = defaultdict(set)
    for _, name, chain in _WIDE_NAME.findall(text):
        names[name[3] + chain].add(name)
    false_chains = {chain for chain, found in names.items() if found <= STANDARD_NAMES.keys()}

    def shortened(line: re.Match[str]) -> str:
        start, name, chain = line.groups()
        return (
            f"{start}{STANDARD_NAMES[name]} {chain}" if name[3] + chain in false_chains else line[0]
        )

    return _WIDE_NAME.sub(shortened, text) if false_chains else text
