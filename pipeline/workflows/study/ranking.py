"""What the ranking `auto` means for a model. It never depends on what is in a cache."""

import logging
from collections.abc import Iterable
from statistics import fmean

from pipeline.core.records import Pair, Ranking
from pipeline.engine.attention_table import table_tokens
from pipeline.models.architectures import has_known_blocks, scales_with_batch
from pipeline.models.source import ModelInfo
from pipeline.search.method import Search
from pipeline.store.due import Depth

log = logging.getLogger(__name__)

# By embeddings a search spends about a fifth of its budget. It is then as much work as the table.
_BUDGET_IN_TABLES = 5


def gives_table(model: ModelInfo) -> bool:
    """As far as it can be known without the weights."""
    is_packed = has_known_blocks(model.config) and not scales_with_batch(model.config)
    return is_packed and not model.behaviour.get("hooked")


def check_ranking(search: Search, model: ModelInfo) -> None:
    if search.ranking == "attention" and not gives_table(model):
        message = "%s gives no attention table, so %s ranks its tokens by embeddings."
        log.warning(message, model.source.name, search.label)


def mean_tokens(pairs: Iterable[Pair]) -> float:
    return fmean(pair.rough_tokens for pair in pairs)


def choose_ranking(
    search: Search, tokens: float, model: ModelInfo, depth: Depth, searches: int
) -> Ranking | None:
    """For so many searches, of pairs with so many `tokens`. None if the method has no choice."""
    if search.ranking is None:
        return None
    if not gives_table(model) or not depth.lengths:
        return "embeddings"
    if search.ranking != "auto":
        return search.ranking
    asked = searches * depth.most_passes * (tokens + depth.lengths[-1])
    return "attention" if asked >= _BUDGET_IN_TABLES * table_tokens(model.layout) else "embeddings"
