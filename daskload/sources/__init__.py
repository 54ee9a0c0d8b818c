"""What `convert` reads. `interface.py` has what every format offers."""
