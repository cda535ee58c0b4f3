"""The base class of a launcher's table.

It is apart from `launch`, which imports every installed launcher, so that a launcher's module can be imported first.
"""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar

from runner.plugin.config.spec import ConfigErrors, Spec

if TYPE_CHECKING:
    from runner.plugin.config.manifest import Manifest
    from runner.plugin.launcher import Launcher


class LauncherSpec(Spec):
    """Base class of `[launch.NAME]`, the table of the launcher that `launch.on` names."""

    usual_restarts: ClassVar[int] = 0
    """The value of `launch.max_restarts = "auto"`."""

    @abstractmethod
    def build(self) -> Launcher:
        """Build the launcher."""

    def conflicts(self, manifest: Manifest) -> ConfigErrors:
        """Yield the settings that this launcher cannot honor. Unlike a `check_*` rule, it runs only if it is chosen."""
        yield from ()
