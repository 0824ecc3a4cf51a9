"""The one driver that every search runs in. It knows no method by name."""
