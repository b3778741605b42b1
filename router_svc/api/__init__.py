"""Stage 1: each dialect turns its wire format into a request, and the reply's messages back."""
