"""Three-state secondary structure, by Kabsch and Sander's hydrogen bond rules."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import KDTree

from recordmill.jobs.proteins.structure import CA, CB, OXYGEN, C, Chain, N

_COUPLING = 27.888
_BOND_KCAL = -0.5
_REACH_ANGSTROMS = 9
# A residue in a folded protein has about twenty within reach.
_MOST_NEIGHBOURS = 200

Bonds = NDArray[np.bool_]


class _Ladder(NamedTuple):
    first: tuple[int, int]
    last: tuple[int, int]


def _hydrogen_bonds(chain: Chain) -> Bonds:
    """Returns a matrix by acceptor and donor."""
    n, ca, c, o = (chain.atoms[:, atom] for atom in (N, CA, C, OXYGEN))
    tree = KDTree(ca)
    if tree.count_neighbors(tree, _REACH_ANGSTROMS) > _MOST_NEIGHBOURS * len(ca):
        raise ValueError("its atoms lie on top of one another, or are not in ångströms")
    near = tree.query_pairs(np.nextafter(_REACH_ANGSTROMS, 0), output_type="ndarray")
    acceptor, donor = np.concatenate([near, near[:, ::-1]]).T
    is_proline = np.array([letter == "P" for letter in chain.letters])
    possible = (donor != acceptor + 1) & ~is_proline[donor]
    acceptor, donor = acceptor[possible], donor[possible]
    with np.errstate(divide="ignore", invalid="ignore"):
        h = n.copy()
        h[1:] += (c - o)[:-1] / np.linalg.norm((c - o)[:-1], axis=1, keepdims=True)
        on, ch, oh, cn = (
            1 / np.linalg.norm(one[acceptor] - other[donor], axis=1)
            for one, other in ((o, n), (c, h), (o, h), (c, n))
        )
        energy = np.round(_COUPLING * (on + ch - oh - cn), 3)
    order = np.lexsort((acceptor, energy, donor))
    acceptor, donor, energy = acceptor[order], donor[order], energy[order]
    rank = np.arange(len(donor)) - np.searchsorted(donor, donor)
    bonded = (rank < 2) & (energy < _BOND_KCAL)
    bonds = np.zeros((len(ca), len(ca)), bool)
    bonds[acceptor[bonded], donor[bonded]] = True
    return bonds


def _ladders(bridges: Bonds, direction: int) -> Iterator[_Ladder]:
    found = {(i, j) for i, j in (np.argwhere(bridges) + 1).tolist()}
    for i, j in found:
        if (i - 1, j - direction) not in found:
            steps = (
                next(k for k in itertools.count(1) if (i + k, j + k * direction) not in found) - 1
            )
            yield _Ladder((i, j), (i + steps, j + steps * direction))


def _mark_strands(states: bytearray, bonds: Bonds, piece: NDArray[np.intp]) -> None:
    def mark(one: int, other: int) -> None:
        states[min(one, other) : max(one, other) + 1] = b"E" * (abs(one - other) + 1)

    # These matrices leave out the chain's ends, where no bridge can be.
    is_inner = piece[:-2] == piece[2:]
    allowed = np.triu(is_inner[:, None] & is_inner, 3)
    one_way = bonds[:-2, 1:-1] & bonds[1:-1, 2:].T
    parallel = allowed & (one_way | one_way.T)
    narrow, wide = bonds[1:-1, 1:-1], bonds[:-2, 2:]
    antiparallel = allowed & ~parallel & ((narrow & narrow.T) | (wide & wide.T))
    for bridges, direction in ((parallel, 1), (antiparallel, -1)):
        ladders = list(_ladders(bridges, direction))
        for first, last in ladders:
            mark(first[0], last[0])
            mark(first[1], last[1])
        for (_, (i, j)), ((next_i, next_j), _) in itertools.permutations(ladders, 2):
            p, q = next_i - i, direction * (next_j - j)
            is_bulge = 1 <= p <= 5 and 0 <= q <= 5 and min(p, q) <= 2
            if is_bulge and piece[i] == piece[next_i] and piece[j] == piece[next_j]:
                mark(i, next_i)
                mark(j, next_j)


def _mark_helices(states: bytearray, bonds: Bonds, piece: NDArray[np.intp]) -> None:
    for width, state, yields_to in ((4, b"H", b""), (3, b"G", b"EH"), (5, b"I", b"EG")):
        turns = bonds.diagonal(width) & (piece[:-width] == piece[width:])
        for start in (np.flatnonzero(turns[:-1] & turns[1:]) + 1).tolist():
            if set(yields_to).isdisjoint(states[start : start + width]):
                states[start : start + width] = state * width


def secondary_structure(chain: Chain) -> str:
    """Returns H, E or C for each residue. One that lacks a backbone atom is left out, and is C."""
    kept = np.flatnonzero(np.isfinite(chain.atoms[:, :CB]).all(axis=(1, 2)))
    whole = Chain("".join(chain.letters[at] for at in kept), chain.atoms[kept])
    bonds, piece = _hydrogen_bonds(whole), np.append(0, whole.breaks().cumsum())
    states = bytearray(b"C" * len(kept))
    _mark_strands(states, bonds, piece)
    _mark_helices(states, bonds, piece)
    everywhere = np.full(len(chain.letters), ord("C"), np.uint8)
    everywhere[kept] = np.frombuffer(states, np.uint8)
    return everywhere.tobytes().decode().replace("G", "H").replace("I", "H")
