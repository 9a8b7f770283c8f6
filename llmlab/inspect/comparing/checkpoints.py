"""Tells whether a quantised checkpoint differs from the reference's only as its formats must."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from llmlab.inspect.comparing.folding import Folding
from llmlab.inspect.engines.formats import is_quantised, typical_error, weight_error
from llmlab.inspect.wording import listed, percent
from llmlab.kernels.contract.call import same_bits
from llmlab.kernels.formats.packed import Format
from llmlab.models.architecture.param import Param
from llmlab.models.architecture.sites import Site
from llmlab.models.checkpoint.formats.tensor_file import TensorFile
from llmlab.models.program.program import UnitProgram
from llmlab.models.weights.store import WeightStore
from llmlab.nodes.travel import Contents, Twinned
from llmlab.placement.memory import HOST
from llmlab.placement.units import Unit

_HALVES: dict[object, str] = {torch.float16: "float16", torch.bfloat16: "bfloat16"}
_FOLDED = "Q5_0"  # allowed to a float tensor that has taken on scales which had to be fitted


class Findings(NamedTuple):
    """What a Ray node has found in the weights that it has looked at."""

    differ: bool
    folded: bool
    damage: dict[str, str]
    limits: dict[str, float]
    unsound: list[tuple[Unit, str, int | None]]


class Checkpoints(Twinned):
    """It compares the values that are stored, before `quantize`, and each tensor only once."""

    def __init__(self, ours: WeightStore, theirs: WeightStore) -> None:
        self._stores, self._files = (ours, theirs), (ours.unedited_files(), theirs.unedited_files())
        self.shared = ours.shapes is theirs.shapes and ours.overlay is theirs.overlay
        self.differ = False  # whether any stored values have been found to
        self.damage: dict[str, str] = {}  # a clause, by the name of the model's tensor
        self.limits: dict[str, float] = {}  # by format: the most that it was allowed to explain
        self._quantised = not self.shared and any(map(stored_formats, self._stores))
        self._sound: dict[tuple[Unit, str, int | None], bool] = {}
        self._folding = Folding(self._values)

    def twin_contents(self) -> Contents:
        return {"stores": self._stores}

    def become_twin(self, contents: Contents) -> None:
        Checkpoints.__init__(self, *contents["stores"])

    def findings(self) -> Findings:
        unsound = [key for key, sound in self._sound.items() if not sound]
        return Findings(self.differ, self._folding.found, self.damage, self.limits, unsound)

    def absorb(self, found: Findings) -> None:
        self.differ |= found.differ
        self._folding.found |= found.folded
        self.damage |= found.damage
        self._sound |= dict.fromkeys(found.unsound, False)
        for name, limit in found.limits.items():
            self.limits[name] = max(limit, self.limits.get(name, 0.0))

    @property
    def all_sound(self) -> bool:
        """Of the weights that have been looked at."""
        return all(self._sound.values())

    def may_differ(self, ours: Param, theirs: Param) -> bool:
        """Whether a format can be what parts the two, as they are held."""
        if self.shared:
            return ours.format != theirs.format
        return self._quantised or bool(ours.format or theirs.format)

    def differ_at(self, unit: Unit, role: str) -> bool:
        """Whether both have this parameter, with other stored values."""
        routed, shape = (param := self._stores[0].params[unit][role]).routed, param.shape
        experts = [] if self.shared else range(shape[0]) if routed else [None]
        pairs = (self._values(unit, role, expert) for expert in experts)
        return any(pair is not None and not same_bits(*pair) for pair in pairs)

    def is_sound(self, unit: UnitProgram, site: Site, argument: str, expert: int | None) -> bool:
        """Of one of the site's weights, or of one expert's share of it."""
        key = unit.unit, unit.outline.nodes[site.local].weights[argument], expert
        if not self.shared and key not in self._sound:
            self._sound[key] = self._check(unit, site, argument, expert)
        return self.shared or self._sound[key]

    def unseen_damage(self) -> str:
        """For a run with no fault: a sentence on a damaged weight that its dtype's rounding hid."""
        for name, words in self.damage.items():
            return (
                f"The weight {name} differs from the reference's: {words}. These tokens do not "
                "show that"
            )
        return ""

    def notes(self) -> list[str]:
        """For a run with no fault: what the formats could hide."""
        notes = []
        if self.limits:
            limits = listed([f"{percent(most)} in {name}" for name, most in self.limits.items()])
            notes.append(
                f"Each matrix that ran may differ from the reference's by up to {limits}. Smaller "
                "damage could hide, as could a few wrong values in a long row"
            )
        if self._folding.found:
            notes.append(
                "The quantiser has moved scales between neighbouring weights, as AWQ does. They "
                "cancel, so they are no fault, but they add to the total error of the sites between"
            )
        return notes

    def _check(self, unit: UnitProgram, site: Site, argument: str, expert: int | None) -> bool:
        role = unit.outline.nodes[site.local].weights[argument]
        if (values := self._values(unit.unit, role, expert)) is None:
            return False
        ours, theirs = values
        # A matrix must undo the scales that its input has taken on, even if it looks unchanged.
        must_fold = self._quantised and self._folding.reaches(unit, site, expert)
        if same_bits(ours, theirs) and not must_fold:
            return True
        self.differ = True
        params = [store.params[unit.unit][role] for store in self._stores]
        names = [param.names[(expert or 0) * param.scattered] for param in params]
        own, other = map(_format_of, self._files, params, names)
        # Two copies of one quantisation must agree exactly.
        is_copy = own == other and (ours == theirs).float().mean() > 0.5
        is_edited = any(name in s.overlay for s, name in zip(self._stores, names, strict=True))
        if not self._quantised or is_copy or (is_edited and own == other):
            return False
        coarser, finer = sorted((own, other), key=typical_error, reverse=True)

        def measured(right: Tensor, format: Format | str) -> tuple[float, float]:
            rounded, exact = (ours, right) if coarser is own else (right, ours)
            return weight_error(rounded, exact, format, finer)

        error, limit = measured(theirs, coarser)
        if must_fold or limit < error < math.inf:
            folded = self._folding.applied(unit, site, argument, expert, theirs)
            if folded is not None:
                error, limit = measured(folded, coarser if is_quantised(coarser) else _FOLDED)
        name = _name(coarser)
        if not error <= limit:
            size = f"off by {percent(error)}, where {name} explains {percent(limit)}"
            self.damage[names[0]] = f"it is {size if math.isfinite(error) else 'not finite'}"
        elif is_quantised(coarser):
            self.limits[name] = max(limit, self.limits.get(name, 0.0))
        return error <= limit

    def _values(self, unit: Unit, role: str, expert: int | None) -> tuple[Tensor, Tensor] | None:
        """The model's and the reference's in float32, if both have it, in one shape."""
        if any(role not in store.params[unit] for store in self._stores):
            return None
        ours, theirs = (_stored(store, store.params[unit][role], expert) for store in self._stores)
        if unit == "embed":  # a vocabulary may be padded
            ours, theirs = ours[: len(theirs)], theirs[: len(ours)]
        return (ours, theirs) if ours.shape == theirs.shape else None


def stored_formats(store: WeightStore) -> list[str]:
    """The quantised formats that a checkpoint has."""
    params = (param for unit in store.params.values() for param in unit.values())
    files = store.unedited_files()
    formats = (_format_of(files, param, param.names[0]) for param in params)
    return sorted({_name(each) for each in formats if is_quantised(each)})


def _format_of(files: Mapping[str, TensorFile], param: Param, name: str) -> Format | str:
    """Of a stored tensor. One that a user has set counts as what it replaces."""
    if name not in files:
        return param.stored_format or "float32"
    entry = files[name].entries[name]
    if is_quantised(entry.stored_as) and files[name].format_of(name) is None:  # read widened
        return entry.stored_as
    return files[name].format_of(name) or _HALVES.get(entry.dtype, "float32")


def _name(format: Format | str) -> str:
    return format.lower() if isinstance(format, str) else format.name


def _stored(store: WeightStore, param: Param, expert: int | None) -> Tensor:
    if expert is None or not param.routed:
        return store.load(param, HOST, torch.float32)
    store.verify()
    values = HOST.take(store.expert(param, expert), torch.float32).reshape(param.shape[1:])
    store.unmap()
    return values
