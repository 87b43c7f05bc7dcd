"""What travels between the ranks, and on which legs."""
