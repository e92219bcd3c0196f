"""What runs come to: their metrics, the code that ran, the causes of failures, and sweeps' summaries."""
