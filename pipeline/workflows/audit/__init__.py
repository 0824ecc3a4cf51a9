"""`reach verify`: claims, and their replay under any model."""
