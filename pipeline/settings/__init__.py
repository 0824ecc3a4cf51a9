"""What a user may set: a study, a job and a framing, from flags or a YAML file."""
