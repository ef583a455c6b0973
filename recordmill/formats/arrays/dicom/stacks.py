"""The slices of a series in the order of their positions, and whether they make a grid."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from recordmill.errors import InputError
from recordmill.formats.arrays.dicom.headers import Frame
from recordmill.formats.arrays.dicom.series import Series

# Positions are rounded when they are written. These are shares of a step and of a pixel.
_STEP_TOLERANCE, _PIXEL_TOLERANCE = 0.1, 0.25
_SAME_PLACE_MM = 1e-3
# Across a longer gap, in steps or thicknesses, there is nothing to interpolate from.
_LONGEST_GAP = 3
# A straightened series has at most so many slices for each usual step.
_FINEST_DIVISION = 4
_MOST_LISTED_STEPS = 8


def _steps(frame: Frame) -> NDArray[np.float64]:
    return np.reshape(frame.steps or (), (2, 3))


def _normal(frame: Frame) -> NDArray[np.float64]:
    down, along = _steps(frame)
    normal = np.cross(along, down)
    return np.asarray(normal / np.linalg.norm(normal))


@dataclass(frozen=True)
class Stack:
    place: str
    title: str
    frames: Sequence[Frame]

    @classmethod
    def of(cls, series: Series) -> "Stack":
        """Refuses slices that no resampling could make one volume of."""
        frames = [frame for header in series.headers for frame in header.frames]
        first = frames[0]
        most_difference = _PIXEL_TOLERANCE * min(first.pixel_size or ()) / max(first.pixels.shape)
        for frame in frames:
            is_alike = frame.steps is not None and frame.pixels.shape == first.pixels.shape
            if not is_alike or np.abs(_steps(frame) - _steps(first)).max() > most_difference:
                raise frame.pixels.fault(
                    f"has another size or direction than {first.pixels.path}",
                    "Give each stack of slices a folder of its own, or leave the series out.",
                )
        normal = _normal(first)
        frames.sort(key=lambda frame: float(normal @ np.array(frame.position)))
        stack = cls(series.place, series.title, frames)
        repeats = np.diff(stack.heights) < _SAME_PLACE_MM
        if repeats.any():
            at = int(repeats.argmax())
            raise frames[at + 1].pixels.fault(
                f"repeats the position of {frames[at].pixels.path}",
                "If the series has several echoes, phases or copies, keep the files of one.",
            )
        return stack

    @functools.cached_property
    def _axes(self) -> NDArray[np.float64]:
        """As columns: one millimetre along the normal, a step down, and a step along a row."""
        return np.column_stack([_normal(self.frames[0]), *_steps(self.frames[0])])

    def locate(self, points: NDArray[np.float64]) -> NDArray[np.float64]:
        """Returns each point's height above the first slice in mm, and its row and column there."""
        return np.linalg.solve(self._axes, (points - np.array(self.frames[0].position)).T).T

    @functools.cached_property
    def _corners(self) -> NDArray[np.float64]:
        return self.locate(np.array([frame.position for frame in self.frames]))

    @property
    def heights(self) -> NDArray[np.float64]:
        return self._corners[:, 0]

    @property
    def shifts(self) -> NDArray[np.float64]:
        """How many rows and columns each slice lies off the first."""
        return self._corners[:, 1:]

    @property
    def step(self) -> float:
        if len(self.frames) == 1:
            return self.frames[0].thickness or 1.0
        return float(self.heights[-1] / (len(self.frames) - 1))

    def affine(self, step: float, shift: Sequence[float] = (0, 0)) -> NDArray[np.float64]:
        """From x, y and z to RAS, for a grid that starts `shift` pixels off the first slice."""
        affine = np.eye(4)
        affine[:3, :3] = (self._axes * (step, 1, 1))[:, ::-1]
        affine[:3, 3] = self._axes[:, 1:] @ shift + np.array(self.frames[0].position)
        return affine

    def slice_at(self, heights: NDArray[np.float64]) -> int | None:
        """Returns the slice in which points of these heights all lie."""
        nearest = int(np.abs(self.heights - heights.mean()).argmin())
        tolerance = np.diff(self.heights).min(initial=self.step) / 4
        return nearest if np.abs(heights - self.heights[nearest]).max() <= tolerance else None

    def _uneven_steps(self) -> str:
        even = np.arange(len(self.frames)) * self.step
        if np.abs(self.heights - even).max() <= _STEP_TOLERANCE * self.step:
            return ""
        steps = np.diff(self.heights)
        multiples, at = steps / steps.min(), int(steps.argmax())
        if np.abs(multiples - np.rint(multiples)).max() < _STEP_TOLERANCE:
            missing = int((np.rint(multiples) - 1).sum())
            return f"{missing:,} missing slice{'s' if missing > 1 else ''}, {self._between(at)}"
        distinct = np.unique(steps.round(2))[:_MOST_LISTED_STEPS]
        return f"uneven steps of {', '.join(f'{step:g}' for step in distinct)} mm"

    def _between(self, at: int) -> str:
        before, after = (frame.pixels.path.rpartition("/")[2] for frame in self.frames[at : at + 2])
        return f"as between {before} and {after}"

    def _tilt(self) -> str:
        if np.abs(self.shifts).max() <= _PIXEL_TOLERANCE:
            return ""
        sideways = np.linalg.norm(self.shifts @ self._axes[:, 1:].T, axis=1)
        degrees = np.degrees(np.arctan2(sideways.max(), self.heights[sideways.argmax()]))
        return f"a gantry tilt of {degrees:.1f} degrees"

    @property
    def irregularity(self) -> str:
        """Why the slices cannot be stacked as they are, or nothing."""
        return " and ".join(filter(None, [self._tilt(), self._uneven_steps()]))

    def even_heights(self) -> NDArray[np.float64]:
        """Returns those of the slices of a regular grid that loses none of these."""
        steps = np.diff(self.heights)
        usual = float(np.quantile(steps, 0.5, method="lower"))
        thicknesses = np.array([frame.thickness for frame in self.frames])
        reach = np.maximum(np.maximum(thicknesses[1:], thicknesses[:-1]), usual)
        is_too_long = steps > (_LONGEST_GAP + _STEP_TOLERANCE) * reach
        if is_too_long.any():
            at = int(is_too_long.argmax())
            reason = (
                f"{self.title} has a gap of {steps[at]:g} mm, {self._between(at)}, which is too "
                "long to interpolate across."
            )
            raise InputError(self.place, reason, "Restore the slices, or keep those on one side.")
        step = max(steps.min(), usual / _FINEST_DIVISION)
        return np.linspace(0, self.heights[-1], round(self.heights[-1] / step) + 1)
