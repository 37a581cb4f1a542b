"""The kernels that read a student's and a teacher's logits side by side."""
