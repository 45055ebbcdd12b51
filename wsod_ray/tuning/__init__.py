"""What a sweep tries, how a trial is scored, and what is made of the results. Ray Tune drives it from `pipeline`."""
