"""A round, from when its participants have trained to the model it gives. No I/O and no clock."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from disco_py.aggregator.combine import combine, is_finite
from disco_py.aggregator.members import BadSumError, Member, RejectedError, Steps
from disco_py.aggregator.model import GlobalModel, Proposal
from disco_py.aggregator.sums import Sums
from disco_py.protocol import scores
from disco_py.protocol.frames import Payload
from disco_py.protocol.lanes import Integers, unpack
from disco_py.protocol.messages import Keys
from disco_py.protocol.planning import make_plan
from disco_py.protocol.scores import Score, read_score
from disco_py.runs.checkpoints import Checkpoint
from disco_py.task.schema import Task


@dataclass(frozen=True)
class Outcome:
    proposal: Proposal
    contributors: int
    holders: list[Member]
    """Those who were sent the proposal."""
    trained: Score
    held_out: Score


class Round:
    def __init__(self, task: Task, model: GlobalModel, sums: Sums) -> None:
        self.task, self.model, self.codec, self.sums = task, model, model.codec, sums

    def run(
        self, keys: Mapping[Member, Keys], stage: Callable[[Checkpoint], None]
    ) -> Steps[Outcome]:
        """`stage` is called with the proposed model while participants score it."""
        if keys:
            yield from self.sums.exchange_keys(keys)
        total, singles = yield from self._sketch()
        if self.codec.mode == "lossless" and not keys:
            proposal = yield from self._combine_weights(singles)
            trained = sum((singles[member] for member in self.sums.members), Score())
        else:
            proposal = yield from self._add_updates(total)
            trained = read_score(total)
        if self.task.privacy.dp:
            trained = Score()  # what was counted is steps
        contributors = len(self.sums.members)
        holders = self.sums.gather()
        held_out = yield from self._score(proposal, stage)
        return Outcome(proposal, contributors, holders, trained, held_out)

    def _sketch(self) -> Steps[tuple[list[Integers], dict[Member, Score]]]:
        """The sum of the sketches and, where there are no masks, each member's score."""
        lanes = self.codec.sketch_lanes(len(self.sums.gather()))
        singles = {}

        def inspect(member: Member, payload: Payload) -> None:
            sketch = unpack(lanes, payload[:])
            if problem := self._implausible(sketch, 1):
                raise RejectedError(f"its sketch {problem}")
            singles[member] = read_score(sketch)

        total = yield from self.sums.add("sketch", lanes, inspect)
        if problem := self._implausible(total, len(self.sums.members)):
            raise BadSumError(f"the sum of the sketches {problem}")
        return total, singles

    def _implausible(self, sketch: list[Integers], parties: int) -> str | None:
        score, most = read_score(sketch), parties * self.task.round_tokens
        if not parties <= score.tokens <= most:
            return f"counts {score.tokens} trained tokens, not from {parties} to {most}"
        statistics, votes = sketch
        if not score.plausible(most) or statistics.min() < 0 or votes.max(initial=0) > 0:
            return "holds impossible values"
        return None

    def _add_updates(self, sketches: list[Integers]) -> Steps[Proposal]:
        plan = make_plan(self.codec, sketches, len(self.sums.members), seed=self.model.round)
        self.sums.gather()
        total = yield from self.sums.add("update", self.codec.update_lanes(plan.parties), plan=plan)
        mean = self.codec.decode(plan, total)
        del total
        if len(self.sums.members) < plan.parties:
            # By heads, not tokens: a second count would give the dropouts' away by subtraction.
            mean *= plan.parties / len(self.sums.members)
        return self.model.propose(self.sums.attempt, mean)

    def _combine_weights(self, trained: Mapping[Member, Score]) -> Steps[Proposal]:
        models: dict[Member, Payload] = {}

        def accept(member: Member, payload: Payload) -> None:
            if not is_finite(payload):
                raise RejectedError("its update holds NaN or infinity")
            models[member] = payload

        self.sums.gather()
        yield from self.sums.collect("update", 4 * self.codec.layout.size, accept)
        # An order that depends on the updates alone makes the rounding repeatable.
        order = sorted(models, key=lambda member: bytes(models[member][-4096:]))
        mean = combine(
            self.task.federation,
            self.model.checkpoint.weights,
            [models[member] for member in order],
            [trained[member].tokens for member in order],
        )
        return self.model.propose(self.sums.attempt, mean, of_weights=True)

    def _score(self, proposal: Proposal, stage: Callable[[Checkpoint], None]) -> Steps[Score]:
        for member in self.sums.members:
            member.link.send(proposal.message, proposal.payload)
        total = yield from self.sums.add(
            "score",
            scores.LANES,
            download=len(proposal.payload),
            meanwhile=lambda: stage(proposal.checkpoint),
        )
        held_out, against, voters = read_score(total), int(total[0][2]), len(self.sums.members)
        training = self.task.training
        most = training.eval_batches * training.batch_size * self.task.model.context_length
        if not (held_out.plausible(voters * most) and 0 <= against <= voters):
            raise BadSumError("the sum of the scores holds impossible values")
        if 2 * against > voters:
            raise BadSumError(f"{against} of {voters} participants found the new model far worse")
        return held_out
