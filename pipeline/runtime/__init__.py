"""A loaded model with its engine, its verifier and its measured rounding."""
