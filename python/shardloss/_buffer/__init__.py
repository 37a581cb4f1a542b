"""What a call asks for, and what passes between the kernels of any back end."""
