"""What each table other than `outcomes` comes to, in a few rows."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from pipeline.analysis.query import database
from pipeline.store.results import Results

_ARM = "model, precision, method"

SUMMARIES = {
    "explore": f"""
        WITH found AS (
            SELECT {_ARM}, state_id, unnest(lengths) AS within, k, state_passes FROM explore
        ), sizes AS (
            SELECT {_ARM}, within, state_id, count(*) FILTER (k <= within) AS tokens,
                max(state_passes) AS passes
            FROM found GROUP BY ALL
        )
        SELECT {_ARM}, within AS k, count(*) AS states, avg(tokens) AS mean_tokens,
            min(tokens) AS fewest, max(tokens) AS most, avg(passes) AS passes_a_state
        FROM sizes GROUP BY ALL ORDER BY ALL""",
    "embeddings": f"""
        SELECT {_ARM}, count(norm) AS tokens, avg(spread) AS spread, avg(norm) AS norm,
            avg(mean_distance) AS mean_distance, avg(mean_squared_distance) AS mean_squared_distance
        FROM embeddings GROUP BY ALL ORDER BY ALL""",
    "encode": f"""
        SELECT {_ARM}, tokens, count(*) AS texts, avg(success::int) AS success,
            avg(tokens_written / tokens) AS share_written, avg(steps) AS steps
        FROM encode WHERE error IS NULL GROUP BY ALL ORDER BY ALL""",
    "invert": f"""
        SELECT {_ARM}, count(*) AS texts, sum(tokens_recovered) / sum(tokens) AS recovered,
            avg(distance) AS distance, avg(shifted_distance) AS shifted_distance,
            avg(repetition) AS repetition, avg(same_next_token::int) AS same_next_token,
            min_by(readings[1], text_id) AS first_reading
        FROM invert WHERE error IS NULL GROUP BY ALL ORDER BY ALL""",
    "walk": f"""
        WITH ends AS (
            FROM walk WHERE error IS NULL
            QUALIFY step = max(step) OVER (PARTITION BY {_ARM}, text_id, kind)
        )
        SELECT {_ARM}, kind, step AS steps, avg(input_distance) AS input_distance,
            avg(output_distance) AS output_distance, avg(ratio) AS ratio,
            min_by(reading, text_id) AS first_reading
        FROM ends GROUP BY ALL ORDER BY ALL""",
    "lens": f"""
        WITH last AS (
            FROM lens WHERE error IS NULL AND view = 'residual'
            QUALIFY position = max(position) OVER (PARTITION BY {_ARM}, text_id, prompted)
        )
        SELECT {_ARM}, text_id, prompted, list(nearest ORDER BY layer) AS next_token_by_layer
        FROM last GROUP BY ALL ORDER BY ALL LIMIT 40""",
    "attention_bound": f"""
        SELECT {_ARM}, k, count(*) AS heads, count(*) FILTER (vacuous) AS vacuous,
            min(log10_ratio) AS least_log10_ratio, median(log10_ratio) AS median_log10_ratio
        FROM attention_bound WHERE error IS NULL GROUP BY ALL ORDER BY ALL""",
}


def summarise(results: Results, names: Iterable[str]) -> Iterator[tuple[str, pa.Table]]:
    tables = results.tables(quietly=True)
    for name in dict.fromkeys(names):
        with database({name: tables[name]}) as connection:
            yield name, pa.table(connection.sql(SUMMARIES[name]))
