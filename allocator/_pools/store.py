"""What the two kinds of backing, whole segments and expandable memory, have in common."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from .reach import Reach

if TYPE_CHECKING:
    from .request import Request


class Extent(NamedTuple):
    """Idle memory that the driver can take back by itself: a segment, or a page."""

    address: int
    size: int
    # Checks again that it is idle, and says whether it was. No capture may be open.
    release: Callable[[Reach], bool]


class Plan(Protocol):
    """One way to get the memory for a request."""

    @property
    def preferred(self) -> int:
        """The bytes to add if there is room to spare."""

    @property
    def least(self) -> int:
        """The fewest bytes that will do."""

    def needs(self, extent: Extent) -> bool:
        """Whether it counts on idle memory that would otherwise be released."""

    def carry_out(self, size: int) -> bool:
        """Add `preferred` or `least` bytes. False if the device has no room for them."""


class Store(Protocol):
    def plan(self, request: "Request", reach: Reach) -> Plan: ...

    def excess(self, plan: Plan) -> int:
        """How many idle bytes should go back before the plan is carried out."""

    def note_released(self, extent: Extent) -> None:
        """It went back for the sake of `excess`."""
