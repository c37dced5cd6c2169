"""What a run shows and writes: displays, metrics, samples, plots and dashboards."""
