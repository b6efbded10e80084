"""The turns that wait for a tool or an environment, while the engine goes on with the others."""

import time
from multiprocessing.pool import AsyncResult
from typing import Any

from picoverl.distributed import Mesh, device
from picoverl.extensions.multi_turn.interaction import Interaction, Turn

PATIENCE = 0.25  # seconds. Answers that come this quickly stay together, and so in one batch

Answer = list[int] | None  # the ids that follow a turn, or None where the conversation is over


class Answers:
    """For some `rollout.Conversation`s. A tensor-parallel group's first rank makes the calls."""

    def __init__(
        self, interaction: Interaction | None, mesh: Mesh, conversations: list[Any]
    ) -> None:
        self.interaction, self.mesh = interaction, mesh
        self.awaited: dict[int, Any] = {}  # by the order of asking
        self.calls: dict[int, AsyncResult[Answer]] = {}
        self.asked, self.deadline = 0, 0.0
        if interaction and interaction.opens_conversations:
            new = [each.dialogue for each in conversations if not each.ids]
            openings = mesh.on_first_rank("tp", lambda: interaction.open(new))
            for dialogue, opening in zip(new, openings, strict=True):
                interaction.add_opening(dialogue, opening)

    def ask(self, conversation: Any) -> None:
        self.asked += 1
        self.awaited[self.asked] = conversation
        if self.interaction and self.mesh.rank("tp") == 0:
            is_last = conversation.turns >= self.interaction.max_turns
            turn = Turn(
                conversation.dialogue, conversation.ids[-1].tolist(), is_last, conversation.room
            )
            self.calls[self.asked] = self.interaction.start(turn)
            self.deadline = time.monotonic() + PATIENCE

    def ready(self, wait: bool) -> list[tuple[Any, Answer]]:
        """Conversations with their answers: at least one if the engine has nothing else to do."""
        found: dict[int, Answer] = dict.fromkeys(self.awaited)
        if self.interaction and self.awaited:
            found = self.mesh.on_first_rank("tp", lambda: self._ready(wait))
        return [(self.awaited.pop(number), answer) for number, answer in found.items()]

    def _ready(self, wait: bool) -> dict[int, Answer]:
        while wait and not any(call.ready() for call in self.calls.values()):
            time.sleep(0.002)
            self.deadline = time.monotonic() + PATIENCE
        is_patient = wait or device().type == "cpu"  # a GPU with work to do must not idle
        for call in self.calls.values() if is_patient else ():
            call.wait(max(0.0, self.deadline - time.monotonic()))
        done = [number for number, call in self.calls.items() if call.ready()]
        return {number: self.calls.pop(number).get() for number in done}
