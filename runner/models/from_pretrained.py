"""Explains the failure of a plugin that loads a model with `from_pretrained` while its network is being built."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from torch.nn.modules.module import register_module_parameter_registration_hook

from runner.errors import UserError
from runner.plugin import MAIN

_CAUSE = "loads a model with from_pretrained(), which fails because runner builds networks on the meta device."
_BUILD_FROM_CONFIG = "Build it from its config instead, as in AutoModel.from_config(AutoConfig.from_pretrained(name))"


@contextmanager
def explaining_from_pretrained(network: str, *, has_initializer: bool) -> Iterator[None]:
    """Turn the meta-device errors that `from_pretrained` causes inside this block into a UserError with the remedy.

    With an initializer, parameters never get memory and the loaded weights would be lost, so the call is always
    rejected. Without one, some libraries' models work, and only a failure is translated. Loading a config or a
    tokenizer with `from_pretrained` creates no parameters, and is always allowed.
    """
    loaded_a_model = False

    def on_parameter(*_: object) -> None:
        nonlocal loaded_a_model
        loaded_a_model = loaded_a_model or _inside_from_pretrained(traceback.walk_stack(None))
        if loaded_a_model and has_initializer:
            raise _error(network)

    try:
        with register_module_parameter_registration_hook(on_parameter):
            yield
    except (RuntimeError, ValueError) as error:
        involved = loaded_a_model or _inside_from_pretrained(traceback.walk_tb(error.__traceback__))
        if involved and re.search(r"\bmeta\b(?!-)", str(error)):
            raise _error(network) from error
        raise


def _inside_from_pretrained(stack: Iterable[tuple[FrameType, int]]) -> bool:
    return any(frame.f_code.co_name == "from_pretrained" for frame, _ in stack)


def _error(network: str) -> UserError:
    if network == MAIN:
        return UserError(
            f"The model's build() {_CAUSE} {_BUILD_FROM_CONFIG}, and return the weights from pretrained_weights(). "
            "See docs/plugins.md."
        )
    return UserError(f'The objective\'s build_network("{network}") {_CAUSE} {_BUILD_FROM_CONFIG}. See docs/plugins.md.')
