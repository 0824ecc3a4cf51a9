"""The independent replay, by the stock Transformers model. It shares no code with the engine."""
