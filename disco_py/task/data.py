"""The `data` section of a task."""

from pydantic import Field

from disco_py.task.section import Section


class DataSpec(Section):
    """How each participant's files become examples."""

    holdout: float = Field(default=0.05, ge=0, le=0.5)
    """Share of each participant's data that is scored and never trained on."""
