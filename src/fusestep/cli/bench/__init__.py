"""``fusestep bench``: the step beside its peers and the bandwidth floor."""
