"""What the searches of one state learn for each other."""

from collections import defaultdict
from collections.abc import Iterable

from pipeline.core.records import Ids, Prompt, Tokens
from pipeline.search.state import SearchState


class Siblings:
    """A state's pairs always go to one worker together, so this does not depend on the cluster."""

    def __init__(self, searches: int = 1) -> None:
        self.several = searches > 1
        # By length, in the order that they were found: a prompt, and the target that it reached.
        self.successes: dict[int, list[tuple[Prompt, Ids]]] = defaultdict(list)
        self._wanting: dict[int, list[SearchState]] = defaultdict(list)

    def join(self, state: SearchState, tokens: Iterable[int]) -> None:
        """Any of these `tokens` meets that search's goal, merely as the model's first choice."""
        for token in tokens if self.several else ():
            self._wanting[token].append(state)
        self.note_success(state)

    def note_success(self, state: SearchState) -> None:
        best = state.findings.best() if self.several else None
        if best and best.verdict.reached:
            self.successes[len(best.prompt)].append((best.prompt, state.evaluator.problem.target))

    def tell(self, teller: SearchState, prompts: Tokens, top_tokens: Tokens) -> None:
        """Suggests a candidate to any other search whose token it brought about."""
        for token in self._wanting.keys() & set(top_tokens.tolist()):
            for state in self._wanting[token]:
                if state is not teller and state.findings.shortest > prompts.shape[1]:
                    hits = prompts[top_tokens == token]
                    for prompt in hits[state.tokens.contain(hits).all(1)][:1]:
                        state.suggest(prompt)

    def stop_telling(self) -> None:
        self._wanting.clear()
