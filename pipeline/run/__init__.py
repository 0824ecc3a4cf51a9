"""Plans a study, hands its shards to workers and commits what they return."""
