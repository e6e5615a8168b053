"""The unit of work that the engine runs, and the data that it runs on."""

from typing import Any, NamedTuple

from flax import struct

from entangle.numerics import trees
from entangle.types import Examples, PyTree, Variables

#: `{"variables": ...}`, with a `"mask"` if weights were chosen.
Model = dict[str, PyTree]


class Data(NamedTuple):
    """The records of an audit, and which of them one model may use.

    Attributes:
        pretrained: The variables that every model starts from, if they are not drawn afresh.
    """

    pool: Examples
    reference: Examples
    test: Examples
    pretrained: Variables | None = None
    member_rows: Any = None
    reference_rows: Any = None

    @property
    def members(self) -> Examples:
        return _chosen(self.pool, self.member_rows)

    @property
    def known(self) -> Examples:
        """The known non-members."""
        return _chosen(self.reference, self.reference_rows)


def _chosen(records: Examples, rows: Any) -> Examples:
    return records if rows is None else trees.take(records, rows)


class Procedure(struct.PyTreeNode):
    """Something that is done to one model: a pytree of settings, and a pure function.

    It is called as `procedure(key, network, data, **earlier)`, where `earlier` holds the results of
    the procedures that it builds on. A fleet maps it over models without knowing what it does.
    """

    def __call__(self, *args: Any, **earlier: Any) -> PyTree:
        raise NotImplementedError

    def passes(self) -> float:
        """Its cost in epochs of plain training, roughly; for progress and for comparing arms."""
        return 0.0

    def users_code(self) -> str | None:
        """Names the user's own code that it runs, if any, for an error message."""
        return None


class HostProcedure(Procedure):
    """A procedure that runs in NumPy, and takes only the earlier results."""
