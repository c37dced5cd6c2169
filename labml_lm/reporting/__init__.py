"""What a run shows and writes: displays, metrics, plots and writers."""
