"""From a recorded elementwise function to one kernel over many tensors. Nothing here is public."""
