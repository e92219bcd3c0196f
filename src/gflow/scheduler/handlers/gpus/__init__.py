"""What follows from readings of the GPUs, and from how jobs fare on them."""
