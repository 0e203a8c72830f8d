"""Each module has a function `contests`, which sets up what `bench` measures for a workload."""
