"""The one harness of the layer benchmarks: contenders enter a race, and its results fill tables and a report."""
