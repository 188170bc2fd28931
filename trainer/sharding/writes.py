"""Notices that a module has written to its own gathered weights, as a masked convolution or a clamp does."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from torch import Tensor, nn

_version_of = attrgetter("_version")


class WatchedParameter(nn.Parameter):
    """A write through `.data` leaves no mark on the tensor, so any use of `.data` counts as one."""

    on_data: Callable[[], None] = staticmethod(lambda: None)

    @property
    def data(self) -> Tensor:
        self.on_data()
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.data.copy_(values)  # FSDP all-gathers into the memory that the parameter has now


class Writes:
    """To the gathered parameters of one unit. Nothing is read from the device."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        self._parameters, self._uses_of_data = parameters, 0
        for parameter in parameters:
            if type(parameter) is nn.Parameter:
                parameter.__class__ = WatchedParameter
                vars(parameter)["on_data"] = self._count_use

    def _count_use(self) -> None:
        self._uses_of_data += 1

    def count(self) -> int:
        """It grows with every write."""
        return self._uses_of_data + sum(map(_version_of, self._parameters))
