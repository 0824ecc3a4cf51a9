"""`reach run`: from a study's settings to its plan, its estimate and its results."""
