"""Says what an adapter needs of its library, so that a change upstream is reported and not passed over."""

import importlib
import pkgutil
import warnings
from collections.abc import Mapping, Sequence

from torch.torch_version import TorchVersion


class Library:
    """`needs` has, for each feature, the internals that it uses, as "module:attribute.attribute".

    `oldest` has the first release that works, for the features that are refused under an earlier one.
    """

    def __init__(
        self, package: str, needs: Mapping[str, Sequence[str]], oldest: Mapping[str, str] | None = None
    ) -> None:
        self.package = package
        self.needs = needs
        self.oldest = oldest or {}
        self._checked: set[str] = set()

    @property
    def version(self) -> str:
        return str(getattr(importlib.import_module(self.package), "__version__", "unknown"))

    def is_older_than(self, release: str) -> bool:
        """A release counts from its first development build on."""
        return TorchVersion(self.version) < f"{release}.dev0"

    def require(self, feature: str) -> None:
        """Raises ImportError unless the installed release has all that `feature` needs."""
        if feature in self._checked:
            return
        if (oldest := self.oldest.get(feature)) is not None and self.is_older_than(oldest):
            raise ImportError(
                f"torchferry needs {self.package} {oldest} or newer for {feature}, but {self.version} is "
                f"installed. Run: pip install --upgrade {self.package}"
            )
        for name in self.needs[feature]:
            try:
                pkgutil.resolve_name(name)
            except (ImportError, AttributeError) as error:
                raise self._lacks(name.replace(":", "."), feature) from error
        self._checked.add(feature)

    def offers(self, feature: str, otherwise: str) -> bool:
        """Like `require`, for a feature that a program can do without. A warning says what happens `otherwise`."""
        try:
            self.require(feature)
        except ImportError as error:
            warnings.warn(f"{error} {otherwise}", stacklevel=2)
            return False
        return True

    def require_attributes(self, feature: str, instance: object, *names: str) -> None:
        """The same check for what only an instance has."""
        for name in names:
            if not hasattr(instance, name):
                raise self._lacks(f"{type(instance).__name__}.{name}", feature)

    def _lacks(self, name: str, feature: str) -> ImportError:
        return ImportError(
            f"torchferry needs {name} for {feature}, but {self.package} {self.version} has no such name. "
            "Upgrade torchferry, or install a release that its manual lists."
        )


def package_of(definition: object) -> str:
    """The top-level package in which a class or a function was defined."""
    return str(getattr(definition, "__module__", "")).partition(".")[0]


def definer_of(cls: type, name: str) -> type:
    """The base class from which `cls` has the attribute `name`, or `object`."""
    return next((base for base in cls.__mro__ if name in vars(base)), object)


def derives_from(cls: type, module: str, name: str | None = None) -> bool:
    """Whether `cls` derives from a class of that module or package, which this does not import."""
    return any(f"{base.__module__}.".startswith(f"{module}.") and name in (None, base.__name__) for base in cls.__mro__)
