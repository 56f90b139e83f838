"""The mathematics: each optimizer's update as a few lines of tensor arithmetic."""
