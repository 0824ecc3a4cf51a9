"""Results on a disk or in an object store: written once, whole or not at all."""
