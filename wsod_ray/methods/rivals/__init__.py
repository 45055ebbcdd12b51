"""The labellers that the capsid paper compares itself with. Each is given the particle's size."""
