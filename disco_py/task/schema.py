"""A task and its sections. The field docstrings become the JSON Schema's descriptions."""

from typing import Literal, NamedTuple

from pydantic import Field

from disco_py.task.data import DataSpec
from disco_py.task.section import Section

FORMAT_VERSION = 1


class Preset(NamedTuple):
    layers: int
    heads: int
    width: int


PRESETS = {
    "gpt-nano": Preset(3, 3, 48),
    "gpt-micro": Preset(4, 4, 128),
    "gpt-mini": Preset(6, 6, 192),
    "gpt2": Preset(12, 12, 768),
}


class ModelSpec(Section):
    """The model that is trained."""

    preset: Literal["gpt-nano", "gpt-micro", "gpt-mini", "gpt2"]
    """Size of a GPT-2 style model trained from scratch."""
    context_length: int = Field(default=128, ge=2, le=8192)
    """Most tokens the model sees at once."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout during training."""


class TrainingSpec(Section):
    """What a participant does in a round."""

    batch_size: int = Field(default=8, ge=1, le=4096)
    """Rows in a batch."""
    gradient_accumulation: int = Field(default=1, ge=1, le=4096)
    """Batches in one optimizer step."""
    steps_per_round: int = Field(default=10, ge=1, le=1_000_000)
    """Optimizer steps between two averagings."""


class FederationSpec(Section):
    """How rounds are run."""

    rounds: int = Field(default=50, ge=1, le=1_000_000)
    """Rounds in the run."""
    min_participants: int = Field(default=3, ge=1, le=100_000)
    """Fewest updates that are averaged. A round waits until it has this many."""


class PrivacySpec(Section):
    """Has no fields: the aggregator sees each participant's weights."""


class Task(Section):
    """Everything the parties to a run agree on."""

    version: Literal[1] = 1
    """Version of the task format."""
    id: str = Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$")
    """Name of the task and of its run folder: letters, digits, - and _."""
    title: str = Field(default="", max_length=200)
    """Shown to participants."""
    description: str = Field(default="", max_length=4000)
    """Shown to participants: say what text they should bring."""
    tokenizer: str = Field(min_length=1, max_length=1024)
    """A Hub name with optional @revision, a folder on the aggregator, or builtin:demo."""
    model: ModelSpec
    data: DataSpec = Field(default_factory=DataSpec)
    training: TrainingSpec = Field(default_factory=TrainingSpec)
    federation: FederationSpec = Field(default_factory=FederationSpec)
    privacy: PrivacySpec = Field(default_factory=PrivacySpec)

    @property
    def total_steps(self) -> int:
        """Optimizer steps of a participant that takes part in every round."""
        return self.federation.rounds * self.training.steps_per_round
