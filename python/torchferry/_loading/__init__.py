"""Gets batches from a source, and from a loader's workers, to the device ahead of the loop."""
